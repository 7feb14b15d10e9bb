"""The back office. Approvals, dunning and the sales report are driven from here."""

from contextlib import suppress
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, path
from django.utils import timezone
from django.utils.decorators import method_decorator
from django.views.decorators.http import require_POST

import dbos_django as dbos
from dbos_django.admin import WorkflowsMixin
from project.models import Charge, Invoice, Order, Product, SalesReport
from project.workflows.approvals import DECISION, approval_id
from project.workflows.invoices import PAID, dunning
from project.workflows.reports import nightly_report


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
    list_display = ["name", "price", "stock"]
    search_fields = ["name"]


@admin.register(Order)
class OrderAdmin(WorkflowsMixin, RecordAdmin):
    list_display = ["__str__", "product", "quantity", "total", "status", "email", "placed_at"]
    list_filter = ["status"]
    search_fields = ["email", "tracking_code"]
    actions = ["approve", "reject"]

    @admin.action(description="Approve selected orders", permissions=["change"])
    def approve(self, request: HttpRequest, orders: QuerySet[Order]) -> None:
        self.decide(request, orders, approved=True)

    @admin.action(description="Reject selected orders", permissions=["change"])
    def reject(self, request: HttpRequest, orders: QuerySet[Order]) -> None:
        self.decide(request, orders, approved=False)

    def decide(self, request: HttpRequest, orders: QuerySet[Order], *, approved: bool) -> None:
        verdict = "approved" if approved else "rejected"
        for order in orders:
            workflow_id = approval_id(order.pk)
            try:
                waiting = dbos.send(workflow_id, approved, topic=DECISION)
            except dbos.WorkflowNotFound:
                waiting = False
            if waiting:
                self.log_change(request, order, f"{verdict.capitalize()}.")
                messages.success(request, f"{order} is {verdict}.")
            else:
                messages.warning(request, f"{order} is not waiting for approval.")


@admin.register(Invoice)
class InvoiceAdmin(WorkflowsMixin, admin.ModelAdmin):
    list_display = ["__str__", "email", "amount", "card", "status"]
    list_filter = ["status"]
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
            dunning.using(id=obj.workflow_id, subject=obj).start(obj.pk, obj.email)

    @admin.action(description="Record a payment for selected invoices", permissions=["change"])
    def record_payment(self, request: HttpRequest, invoices: QuerySet[Invoice]) -> None:
        for invoice in invoices:
            invoice.status = Invoice.Status.PAID
            invoice.save(update_fields=["status"])
            with suppress(dbos.WorkflowNotFound):  # Then there is no dunning to stop.
                dbos.send(invoice.workflow_id, None, topic=PAID)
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
