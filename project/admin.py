"""The back office. Dunning and the sales report are driven from here."""

import re
from contextlib import suppress
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import ObjectDoesNotExist, PermissionDenied
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern, path
from django.utils import timezone
from django.utils.decorators import method_decorator
from django.views.decorators.http import require_POST

import dbos_django as dbos
from dbos_django.admin import WorkflowsMixin
from project import gateway
from project.forms import ProductForm
from project.models import Charge, Invoice, Order, Product, SalesReport
from project.models.invoices import CHARGE_NOW, PAID
from project.workflows import release_0_1
from project.workflows.reports import nightly_report


class NumberedAdmin(admin.ModelAdmin):
    """Finds a row by the number that people know it by: "76", "#76" or "Order 76"."""

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        pattern = rf"(?i)(?:{self.opts.model_name})?[ #-]*(\d{{1,18}})"
        number = re.fullmatch(pattern, search_term.strip())
        if number and (found := queryset.filter(pk=int(number[1]))).exists():
            return found, False
        return super().get_search_results(request, queryset, search_term)


class RecordAdmin(admin.ModelAdmin):
    """For rows that only workflows write: an edit by hand would go behind their backs."""

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return [field.name for field in self.opts.fields]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


@admin.register(Product)
class ProductAdmin(admin.ModelAdmin):
    form = ProductForm
    list_display = ["name", "price", "stock"]
    search_fields = ["name"]


@admin.register(Order)
class OrderAdmin(WorkflowsMixin, NumberedAdmin, RecordAdmin):
    list_display = ["__str__", "product", "quantity", "total", "status", "email", "placed_at"]
    list_filter = ["status"]
    search_fields = ["email", "tracking_code"]
    actions = ["approve", "reject"]

    def has_decide_permission(self, request: HttpRequest) -> bool:
        """Only the orders of the first release are decided here. Later ones are in the inbox."""
        return self.has_change_permission(request) and release_0_1.waiting_approvals().exists()

    @admin.action(description="Approve selected orders", permissions=["decide"])
    def approve(self, request: HttpRequest, orders: QuerySet[Order]) -> None:
        self.decide(request, orders, approved=True)

    @admin.action(description="Reject selected orders", permissions=["decide"])
    def reject(self, request: HttpRequest, orders: QuerySet[Order]) -> None:
        self.decide(request, orders, approved=False)

    def decide(self, request: HttpRequest, orders: QuerySet[Order], *, approved: bool) -> None:
        verdict = "approved" if approved else "rejected"
        for order in orders.order_by("pk"):
            if release_0_1.decide(order, approved):
                self.log_change(request, order, f"{verdict.capitalize()}.")
                messages.success(request, f"{order} is {verdict}.")
            else:
                messages.warning(request, f"{order} is not waiting here. Look in the inbox.")


@admin.register(Invoice)
class InvoiceAdmin(WorkflowsMixin, NumberedAdmin):
    list_display = ["__str__", "email", "amount", "card", "status"]
    list_filter = ["status"]
    search_fields = ["email"]
    actions = ["record_payment"]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return ["email", "amount", "status"] if obj else []

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False  # Its dunning may still need it.

    def save_model(self, request: HttpRequest, obj: Invoice, form: Any, change: bool) -> None:
        if change:
            obj.save(update_fields=["card"])  # The workflow may be changing the status.
        else:
            obj.save()
            obj.dunning.using(id=obj.workflow_id).start()

    def get_urls(self) -> list[URLPattern]:
        # A worker could not see a request that is made inside the view's transaction.
        view = transaction.non_atomic_requests(self.admin_site.admin_view(self.charge_now))
        return [path("<int:pk>/charge/", view, name="shop_invoice_charge"), *super().get_urls()]

    @method_decorator(require_POST)
    def charge_now(self, request: HttpRequest, pk: int) -> HttpResponse:
        """Asks the dunning to try the card, so that this never races with its own tries."""
        invoice = get_object_or_404(self.get_queryset(request), pk=pk)
        if not self.has_change_permission(request, invoice):
            raise PermissionDenied
        try:
            dunning = invoice.dunnings().latest("created_at")
            outcome = dbos.ask(dunning.pk, None, CHARGE_NOW, timeout=5)
        except (gateway.CardDeclined, gateway.GatewayTimeout) as error:
            messages.error(request, str(error))
        except (ObjectDoesNotExist, dbos.WorkflowEnded):
            messages.warning(request, f"Nothing was charged: the dunning of {invoice} is over.")
        except dbos.WaitTimeout:
            messages.warning(request, "Nothing was charged: the dunning is busy or has no worker.")
        except dbos.OutcomeUnknown:
            self.log_change(request, invoice, "Asked for a charge.")
            messages.warning(request, "The gateway is slow. Reload the page to see the outcome.")
        else:
            self.log_change(request, invoice, outcome)
            messages.success(request, outcome)
        return redirect("admin:shop_invoice_change", pk)

    @admin.action(description="Record a payment for selected invoices", permissions=["change"])
    def record_payment(self, request: HttpRequest, invoices: QuerySet[Invoice]) -> None:
        for invoice in invoices:
            invoice.status = Invoice.Status.PAID
            invoice.save(update_fields=["status"])
            with suppress(dbos.WorkflowNotFound):  # Then there is no dunning to stop.
                dbos.send(invoice.workflow_id, None, topic=PAID, to_forks=True)
            self.log_change(request, invoice, "Paid.")
            messages.success(request, f"{invoice} is paid.")


@admin.register(SalesReport)
class SalesReportAdmin(RecordAdmin):
    list_display = ["until", "orders", "revenue"]

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.run_now)
        return [path("run/", view, name="shop_salesreport_run"), *super().get_urls()]

    @method_decorator(require_POST)
    def run_now(self, request: HttpRequest) -> HttpResponse:
        if not self.has_change_permission(request):
            raise PermissionDenied
        nightly_report.start(timezone.now())
        messages.success(request, "The report has been started. Reload the page to see it.")
        return redirect("admin:shop_salesreport_changelist")


@admin.register(Charge)
class ChargeAdmin(RecordAdmin):
    list_display = ["__str__", "reference", "amount", "requests", "captured", "refunded"]
    search_fields = ["reference"]
