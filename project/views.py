"""The shop's pages. Under ATOMIC_REQUESTS, starts and sends commit with the view's own writes."""

from datetime import timedelta
from uuid import uuid4

from django.contrib import messages
from django.contrib.admin.utils import quote
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods, require_POST, require_safe

import dbos_django as dbos
from project.forms import OrderForm, ProgressForm
from project.models.orders import APPROVAL_THRESHOLD, CONFIRMATION, Order, Product
from project.workflows.orders import JOURNAL, STAGE, checkout

STAGES = {
    "reserve": "Reserve stock",
    "approve": "Get approval",
    "charge": "Charge the card",
    "confirm": "Confirm payment",
    "ship": "Ship",
}


def customer_of(request: HttpRequest) -> str | None:
    """The customer has a cookie of their own, because signing out empties the session."""
    cookie: str | None = request.get_signed_cookie("customer", default=None)
    return cookie or request.session.get("customer")  # The first release kept it there.


def remember(customer: str | None, request: HttpRequest, response: HttpResponse) -> HttpResponse:
    response.set_signed_cookie(
        "customer",
        customer or str(uuid4()),
        max_age=timedelta(days=365),
        secure=request.is_secure(),
        httponly=True,
        samesite="Lax",
    )
    return response


def own_orders(request: HttpRequest) -> QuerySet[Order]:
    """The access check. Workflow ids are guessable, so every view reaches them through this."""
    if (customer := customer_of(request)) is None:
        return Order.objects.none()
    return Order.objects.filter(customer=customer).select_related("product")


@require_http_methods(["GET", "HEAD", "POST"])
@never_cache  # So that going back gives a new form, for a new order.
def storefront(request: HttpRequest) -> HttpResponse:
    customer, products = customer_of(request) or str(uuid4()), Product.objects.all()
    form = OrderForm(
        request.POST if request.method == "POST" else None,
        initial={"email": "you@example.com", "product": products.filter(stock__gt=0).first()},
    )
    if form.is_bound and (order := place_order(form, customer)):
        return remember(customer, request, redirect("order", order.pk))
    context = {
        "form": form,
        "products": products,
        "orders": own_orders(request)[:10],
        "approval_threshold": APPROVAL_THRESHOLD,
    }
    return remember(customer, request, render(request, "shop/storefront.html", context))


def place_order(form: OrderForm, customer: str) -> Order | None:
    """Returns the form's order, which is made only the first time that the form is sent."""
    if not form.is_valid():
        # The first of two clicks may have taken the last of the stock.
        return Order.objects.filter(submission=form.submission()).first()
    values = {name: form.cleaned_data[name] for name in form.Meta.fields}
    values |= {"customer": customer, "total": values["product"].price * values["quantity"]}
    order, is_new = Order.objects.get_or_create(submission=form.submission(), defaults=values)
    if is_new:
        checkout.using(id=order.workflow_id).start(order)
    return order


@require_safe
@never_cache
def order_page(request: HttpRequest, pk: int) -> HttpResponse:
    order = get_object_or_404(own_orders(request), pk=pk)
    stages = STAGES.copy()
    if not order.needs_approval:
        del stages["approve"]
    workflow = quote(order.current_workflow_id())
    admin_url = reverse("admin:dbos_django_workflowstatus_change", args=[workflow])
    context = {"order": order, "stages": stages, "admin_url": admin_url}
    return remember(customer_of(request), request, render(request, "shop/order.html", context))


@require_safe
@never_cache
def order_progress(request: HttpRequest, pk: int) -> JsonResponse:
    """What the order page polls. It never waits, so it holds no web worker."""
    order = get_object_or_404(own_orders(request), pk=pk)
    query = ProgressForm(request.GET)
    if not query.is_valid():
        return JsonResponse({"errors": query.errors}, status=400)
    handle = dbos.handle(order.current_workflow_id())
    try:
        progress = handle.progress(stream=JOURNAL, offset=query.cleaned_data["offset"] or 0)
    except dbos.WorkflowNotFound as error:
        raise Http404 from error
    return JsonResponse(
        {
            "order": order.status,
            "answered": {"approve": order.decision, "confirm": order.confirmation},
            "workflow": handle.id,
            "status": progress.status,
            "stage": progress.events.get(STAGE),
            "journal": progress.values,
            "offset": progress.offset,
            "done": progress.done,
        }
    )


@require_POST
def confirm_payment(request: HttpRequest, pk: int) -> HttpResponse:
    """Stands in for the webhook that a real gateway calls."""
    order = get_object_or_404(own_orders(request), pk=pk)
    wanted = "refuse" not in request.POST
    confirmed = order.answer(CONFIRMATION, wanted)
    if confirmed is None:
        state = "has stopped" if order.is_open else f"is {order.status}"
        messages.warning(request, f"Nothing has changed, because this order {state}.")
    elif confirmed != wanted:
        earlier = "confirmed" if confirmed else "cancelled"
        messages.warning(request, f"Nothing has changed: this order was {earlier} already.")
    return redirect("order", order.pk)
