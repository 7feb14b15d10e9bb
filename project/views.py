"""The shop's pages. Under ATOMIC_REQUESTS, starts and sends commit with the view's own writes."""

from uuid import uuid4

from django.contrib.admin.utils import quote
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods, require_POST, require_safe

import dbos_django as dbos
from project.forms import OrderForm, ProgressForm
from project.models import APPROVAL_THRESHOLD, Order, Product
from project.workflows.orders import CONFIRMATION, JOURNAL, STAGE, checkout

STAGES = {
    "reserve": "Reserve stock",
    "approve": "Get approval",
    "charge": "Charge the card",
    "confirm": "Confirm payment",
    "ship": "Ship",
}


def own_orders(request: HttpRequest) -> QuerySet[Order]:
    """The access check. Workflow ids are guessable, so every view reaches them through this."""
    if "customer" not in request.session:
        return Order.objects.none()
    return Order.objects.filter(customer=request.session["customer"]).select_related("product")


@require_http_methods(["GET", "HEAD", "POST"])
def storefront(request: HttpRequest) -> HttpResponse:
    products = Product.objects.all()
    form = OrderForm(
        request.POST if request.method == "POST" else None,
        initial={"email": "you@example.com", "product": products.filter(stock__gt=0).first()},
    )
    if form.is_valid():
        order = form.save(commit=False)
        order.customer = request.session.setdefault("customer", str(uuid4()))
        order.total = order.product.price * order.quantity
        order.save()
        checkout.using(id=order.workflow_id, subject=order).start(order.pk)
        return redirect("order", order.pk)
    context = {
        "form": form,
        "products": products,
        "orders": own_orders(request)[:10],
        "approval_threshold": APPROVAL_THRESHOLD,
    }
    return render(request, "shop/storefront.html", context)


@require_safe
def order_page(request: HttpRequest, pk: int) -> HttpResponse:
    order = get_object_or_404(own_orders(request), pk=pk)
    stages = STAGES.copy()
    if order.total < APPROVAL_THRESHOLD:
        del stages["approve"]
    admin_url = reverse("admin:dbos_django_workflowstatus_change", args=[quote(order.workflow_id)])
    context = {"order": order, "stages": stages, "admin_url": admin_url}
    return render(request, "shop/order.html", context)


@require_safe
@never_cache
def order_progress(request: HttpRequest, pk: int) -> JsonResponse:
    """What the order page polls. It never waits, so it holds no web worker."""
    order = get_object_or_404(own_orders(request), pk=pk)
    query = ProgressForm(request.GET)
    if not query.is_valid():
        return JsonResponse({"errors": query.errors}, status=400)
    try:
        progress = dbos.handle(order.workflow_id).progress(
            stream=JOURNAL, offset=query.cleaned_data["offset"] or 0
        )
    except dbos.WorkflowNotFound as error:
        raise Http404 from error
    return JsonResponse(
        {
            "order": order.status,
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
    confirmed = "refuse" not in request.POST
    key = f"{order.workflow_id}-confirmation"
    try:
        # With the key, a double click sends one message.
        dbos.send(order.workflow_id, confirmed, topic=CONFIRMATION, idempotency_key=key)
    except dbos.WorkflowNotFound as error:
        raise Http404 from error
    return redirect("order", order.pk)
