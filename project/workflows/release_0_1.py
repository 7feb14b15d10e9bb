"""The workflows of the shop's first release, kept for those that it started. Do not copy them.

A history can only be replayed by a body that makes the same calls, with the same names. Delete this
module, and the places that name it, once `manage.py workflows check` passes without it.
"""

from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from itertools import pairwise

from django.utils import timezone

import dbos_django as dbos
from dbos_django.models import WorkflowQuerySet, WorkflowStatus
from project import gateway
from project.mail import OWNER, send_email
from project.models.invoices import PAID, RETRY_DAYS, Invoice
from project.models.orders import APPROVAL_THRESHOLD, CONFIRMATION, Order
from project.workflows import orders
from project.workflows.orders import JOURNAL, OrderFailed, announce

PAYMENT_ERRORS = (gateway.CardDeclined, gateway.GatewayTimeout)

DECISION = dbos.Topic[bool]("decision")
# Whom to ask, how, and how long to wait for an answer.
REQUESTS = [
    ("manager@example.com", "Please approve", timedelta(days=1)),
    ("manager@example.com", "Reminder: please approve", timedelta(days=2)),
    (OWNER, "Escalated: please approve", timedelta(days=4)),
]


def checkout(order_id: int) -> str:
    dbos.compensate(refund, order_id)
    dbos.compensate(cancel_order, order_id)
    try:
        announce("reserve", "Order received.")
        total = reserve_stock(order_id)
        if total >= APPROVAL_THRESHOLD:
            announce("approve", "Stock reserved. An order this large needs a manager's approval.")
            if not approval.using(id=approval_id(order_id)).start(order_id).result():
                raise OrderFailed("The order was not approved.")
        announce("charge", f"Your goods are set aside. Charging ${total}.")
        receipt = charge(order_id)
        announce("confirm", f"The gateway issued receipt {receipt}. Please confirm the payment.")
        if not dbos.recv(CONFIRMATION, timeout=timedelta(hours=1), default=False):
            raise OrderFailed("The payment was not confirmed.")
        announce("ship", "Payment confirmed. The warehouse is packing.")
        tracking_code = ship.start(order_id).result()
    except (OrderFailed, *PAYMENT_ERRORS) as error:
        dbos.write_stream(JOURNAL, str(error))
        raise
    announce("done", f"Shipped, with tracking code {tracking_code}.")
    return tracking_code


def approval_id(order_id: int) -> str:
    return f"order-{order_id}-approval"


def waiting_approvals() -> WorkflowQuerySet:
    return WorkflowStatus.objects.live().filter(name=approval.name)


def decide(order: Order, approved: bool) -> bool:
    """This release waited for a message, not in the inbox. Returns whether this decision counts."""
    undecided = Order.objects.filter(pk=order.pk, decision=None)
    is_waiting = waiting_approvals().filter(pk=approval_id(order.pk)).exists()
    if is_waiting and undecided.update(decision=approved):
        return dbos.send(approval_id(order.pk), approved, DECISION)
    return False


@dbos.workflow(name="shop.approval")
def approval(order_id: int) -> bool:
    for to, request, patience in REQUESTS:
        send_email.start(to, f"{request} order {order_id}", "Decide in the admin, under Orders.")
        if (decision := dbos.recv(DECISION, timeout=patience, default=None)) is not None:
            return decision
    return False


@dbos.workflow(name="shop.ship", queue=orders.shipping)
def ship(order_id: int) -> str:
    dbos.sleep(1)
    return dispatch(order_id, f"TRK-{dbos.uuid().hex[:10].upper()}")


def locked(order_id: int) -> Order:
    return Order.objects.select_for_update().get(pk=order_id)


@dbos.transaction
def reserve_stock(order_id: int) -> Decimal:
    orders.reserve_stock(order := locked(order_id))
    return order.total


@dbos.step(retries=5, retry_on=gateway.GatewayTimeout)
def charge(order_id: int) -> str:
    order = Order.objects.get(pk=order_id)
    reference = order.payment_reference
    # The gateway may have seen this payment under the key of a step.
    earlier = gateway.Charge.objects.filter(reference=reference).first()
    key = earlier.key if earlier else reference
    return gateway.charge(order.card, order.total, reference=reference, key=key)


@dbos.transaction
def dispatch(order_id: int, tracking_code: str) -> str:
    return orders.dispatch(locked(order_id), tracking_code, timezone.now())


@dbos.transaction
def cancel_order(order_id: int) -> None:
    orders.close_order(locked(order_id))
    with suppress(dbos.WorkflowNotFound):
        dbos.cancel(approval_id(order_id))


@dbos.step(retries=10, retry_on=gateway.GatewayTimeout)
def refund(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    if order.status == Order.Status.CANCELLED:
        gateway.refund(order.payment_reference)


@dbos.workflow(name="shop.dunning")
def dunning(invoice_id: int, email: str) -> bool:
    for previous, day in pairwise((0, *RETRY_DAYS)):
        winner, _ = dbos.select(dbos.message(PAID), dbos.timer(timedelta(days=day - previous)))
        if winner == 0:
            return True
        try:
            collect(invoice_id)
        except PAYMENT_ERRORS as error:
            send_email.start(email, f"Invoice {invoice_id} is overdue", str(error))
        else:
            mark_paid(invoice_id)
            return True
    return not write_off(invoice_id)


@dbos.step(retries=5, retry_on=gateway.GatewayTimeout)
def collect(invoice_id: int) -> None:
    invoice = Invoice.objects.get(pk=invoice_id)
    if invoice.status != Invoice.Status.PAID:
        key = dbos.current().idempotency_key
        gateway.charge(invoice.card, invoice.amount, reference=invoice.workflow_id, key=key)


@dbos.transaction
def mark_paid(invoice_id: int) -> None:
    Invoice.objects.filter(pk=invoice_id).update(status=Invoice.Status.PAID)


@dbos.transaction
def write_off(invoice_id: int) -> bool:
    return Invoice.objects.select_for_update().get(pk=invoice_id).write_off()
