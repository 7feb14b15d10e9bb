"""The checkout: a saga that ends with the order shipped, or with all of it undone."""

from datetime import timedelta
from decimal import Decimal

from django.db.models import F

import dbos_django as dbos
from project import gateway
from project.models import APPROVAL_THRESHOLD, Order, Product
from project.workflows.approvals import approval, approval_id
from project.workflows.mail import send_email

CONFIRMATION = dbos.Topic[bool]("confirmation")
# What the order page shows: the event STAGE, and the stream JOURNAL.
STAGE = "stage"
JOURNAL = "journal"

shipping = dbos.Queue("shipping", concurrency=10)


class OrderFailed(Exception):
    """The order cannot go on. The message is meant for the customer."""


@dbos.workflow(name="shop.checkout")
def checkout(order_id: int) -> str:
    """Take an order from placed to shipped, and return its tracking code."""
    # After a failure or a cancel these run last first: the order is closed to shipping, and only
    # then does the money go back.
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
    except (OrderFailed, gateway.CardDeclined, gateway.GatewayTimeout) as error:
        dbos.write_stream(JOURNAL, str(error))
        raise
    announce("done", f"Shipped, with tracking code {tracking_code}.")
    return tracking_code


@dbos.workflow(name="shop.ship", queue=shipping)
def ship(order_id: int) -> str:
    dbos.sleep(1)  # Packing.
    return dispatch(order_id, f"TRK-{dbos.uuid().hex[:10].upper()}")


def announce(stage: str, text: str) -> None:
    dbos.set_event(STAGE, stage)
    dbos.write_stream(JOURNAL, text)


@dbos.transaction
def reserve_stock(order_id: int) -> Decimal:
    order = Order.objects.select_for_update().get(pk=order_id)
    # A crash never repeats a transaction step, but an operator's fork or rewind does.
    if order.status == Order.Status.SHIPPED:
        raise OrderFailed("The order has been shipped already.")
    if order.status != Order.Status.RESERVED:
        available = Product.objects.filter(pk=order.product_id, stock__gte=order.quantity)
        if not available.update(stock=F("stock") - order.quantity):
            raise OrderFailed("There is not enough in stock.")
        order.status = Order.Status.RESERVED
        order.save(update_fields=["status"])
    return order.total


@dbos.step(retries=5, retry_on=gateway.GatewayTimeout)
def charge(order_id: int) -> str:
    order = Order.objects.get(pk=order_id)
    step = dbos.current()
    if step.attempt > 1:
        dbos.write_stream(
            JOURNAL, f"No answer from the gateway. Attempt {step.attempt}.", keep=True
        )
    # The key is the same on every attempt and after a crash, so the card is charged once.
    key = step.idempotency_key
    return gateway.charge(order.card, order.total, reference=order.workflow_id, key=key)


@dbos.transaction
def dispatch(order_id: int, tracking_code: str) -> str:
    order = Order.objects.select_for_update().get(pk=order_id)
    if order.status != Order.Status.RESERVED:
        raise OrderFailed(f"The order is {order.status}, so it cannot be shipped.")
    order.status = Order.Status.SHIPPED
    order.tracking_code = tracking_code
    order.save(update_fields=["status", "tracking_code"])
    # The mail is queued in this transaction: exactly when the order is marked as shipped.
    send_email.start(order.email, f"{order} is on its way", f"Tracking code: {tracking_code}")
    return tracking_code


@dbos.transaction
def cancel_order(order_id: int) -> None:
    order = Order.objects.select_for_update().get(pk=order_id)
    if order.status == Order.Status.SHIPPED:
        return
    if order.status == Order.Status.RESERVED:
        Product.objects.filter(pk=order.product_id).update(stock=F("stock") + order.quantity)
    order.status = Order.Status.CANCELLED
    order.save(update_fields=["status"])


@dbos.step(retries=10, retry_on=gateway.GatewayTimeout)
def refund(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    if order.status == Order.Status.CANCELLED:
        gateway.refund(order.workflow_id)
