"""The checkout: a saga that ends with the order shipped, or with all of it undone.

Each step gets the order freshly loaded, and a transaction step gets it locked as well. A crash
never repeats a transaction step, but an operator's fork or rewind does. So each one looks at the
order's status before it acts.
"""

from datetime import datetime

from django.db.models import F

import dbos_django as dbos
from project import gateway
from project.mail import send_email
from project.models.orders import CHECKOUT, Order, Product
from project.workflows.approvals import is_approved, is_confirmed

# What the order page shows: the event STAGE, and the stream JOURNAL.
STAGE = "stage"
JOURNAL = "journal"

shipping = dbos.Queue("shipping", concurrency=10)


class OrderFailed(Exception):
    """The order cannot go on. The message is meant for the customer."""


@dbos.workflow(name=CHECKOUT)
def checkout(order: Order) -> str:
    """Takes an order from placed to shipped, and returns its tracking code."""
    if not isinstance(order, Order):  # It was started by the shop's first release, with a key.
        from project.workflows import release_0_1

        return release_0_1.checkout(order)

    dbos.compensate(close_order, order)
    try:
        announce("reserve", "Order received.")
        if reserve_stock(order):
            announce("approve", "Stock reserved. An order this large needs a manager's approval.")
            if not is_approved(order):
                raise OrderFailed("The order was not approved.")

        announce("charge", "Your goods are set aside. Charging your card.")
        receipt = charge(order)

        announce("confirm", f"The gateway issued receipt {receipt}. Please confirm the payment.")
        if not is_confirmed(order):
            raise OrderFailed("The payment was not confirmed.")

        announce("ship", "Payment confirmed. The warehouse is packing.")
        dbos.sleep(1)
        tracking_code = dispatch(order, f"TRK-{dbos.uuid().hex[:10].upper()}", dbos.now())
    except (OrderFailed, gateway.CardDeclined, gateway.GatewayTimeout) as error:
        dbos.write_stream(JOURNAL, str(error))
        raise
    announce("done", f"Shipped, with tracking code {tracking_code}.")
    return tracking_code


def announce(stage: str, text: str) -> None:
    dbos.set_event(STAGE, stage)
    dbos.write_stream(JOURNAL, text)


@dbos.transaction
def reserve_stock(order: Order) -> bool:
    """Returns whether the order has yet to be approved."""
    if order.status == Order.Status.SHIPPED:
        raise OrderFailed("The order has been shipped already.")
    if order.status == Order.Status.CANCELLED:
        order.reopenings += 1
        order.decision = order.confirmation = None
    if order.status != Order.Status.RESERVED:
        available = Product.objects.filter(pk=order.product_id, stock__gte=order.quantity)
        if not available.update(stock=F("stock") - order.quantity):
            raise OrderFailed("There is not enough in stock.")
        order.status = Order.Status.RESERVED
        order.save()
    return order.needs_approval and not order.decision


@dbos.step(retries=5, retry_on=gateway.GatewayTimeout)
def charge(order: Order) -> str:
    if order.status == Order.Status.CANCELLED:
        raise OrderFailed("The order has been cancelled.")
    if (attempt := dbos.current().attempt) > 1:
        dbos.write_stream(JOURNAL, f"No answer from the gateway. Attempt {attempt}.", keep=True)
    # The step's own idempotency key would be new in a fork. The order's is not, so the card is
    # charged once, however the step comes to run again.
    key = order.payment_reference
    return gateway.charge(order.card, order.total, reference=key, key=key)


@dbos.transaction(name="shop.dispatch", queue=shipping)
def dispatch(order: Order, tracking_code: str, now: datetime) -> str:
    if order.status == Order.Status.RESERVED:
        order.status = Order.Status.SHIPPED
        order.tracking_code, order.shipped_at = tracking_code, now
        order.save()
        # The mail is queued in this transaction: exactly when the order is marked as shipped.
        send_email.start(order.email, f"{order} is on its way", f"Tracking code: {tracking_code}")
    elif order.status != Order.Status.SHIPPED:
        raise OrderFailed(f"The order is {order.status}, so it cannot be shipped.")
    return order.tracking_code


@dbos.transaction
def close_order(order: Order) -> None:
    """Cancels the order, and puts its stock and its money back."""
    # A fork that has begun has this compensation too, so the order can be left to it.
    if not order.is_open or order.checkouts().live().filter(steps__isnull=False).exists():
        return
    if order.status == Order.Status.RESERVED:
        Product.objects.filter(pk=order.product_id).update(stock=F("stock") + order.quantity)
        refund_payment.start(order.payment_reference)
    order.status = Order.Status.CANCELLED
    order.save()


@dbos.step(name="shop.refund", retries=10, retry_on=gateway.GatewayTimeout)
def refund_payment(reference: str) -> None:
    gateway.refund(reference)
