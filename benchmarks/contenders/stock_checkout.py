"""The checkout of ``project.workflows.orders`` on DBOS, for an order that needs no approval.

DBOS cannot commit a checkpoint in Django's transaction, so each transaction is a step around
``atomic()``. In its favour, it registers no compensation, does not look for forks of the checkout,
and makes the tracking code and the time of shipping in one step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any
from uuid import uuid4

from dbos import DBOS
from django.core.mail import send_mail
from django.db import close_old_connections, transaction
from django.db.models import F
from django.utils import timezone

from project import gateway
from project.models.orders import Order, Product

from .base import expect
from .stock import POLL_SECONDS

#: How often a checkout looks for the result of its dispatch. At first it is DBOS's default.
_RESULT_POLL: dict[str, Any] = {"polling_interval_sec": 1.0}


def launch(*, is_tuned: bool) -> None:
    if is_tuned:
        # A hundred checkouts poll at once, so they would be slower if they did it more often.
        _RESULT_POLL["polling_interval_sec"] = 0.2
    poll = POLL_SECONDS if is_tuned else 1.0
    DBOS.launch()
    DBOS.register_queue("shipping", global_concurrency=10, polling_interval_sec=poll)
    DBOS.register_queue("mail", limiter={"limit": 100_000, "period": 1})


@DBOS.workflow()
def checkout(pk: int) -> str:
    announce("reserve", "Order received.")
    expect("the need for approval", reserve_stock(pk), False)
    announce("charge", "Your goods are set aside. Charging your card.")
    receipt = charge(pk)
    announce("confirm", f"The gateway issued receipt {receipt}. Please confirm the payment.")
    expect("the confirmation", settle(pk, DBOS.recv("confirmation", timeout_seconds=3600)), True)
    announce("ship", "Payment confirmed. The warehouse is packing.")
    DBOS.sleep(1)
    shipment = DBOS.enqueue_workflow("shipping", ship, pk, *label())
    tracking_code: str = shipment.get_result(**_RESULT_POLL)
    announce("done", f"Shipped, with tracking code {tracking_code}.")
    return tracking_code


def announce(stage: str, text: str) -> None:
    DBOS.set_event("stage", stage)
    DBOS.write_stream("journal", text)


@contextmanager
def locked(pk: int) -> Iterator[Order]:
    with transaction.atomic():
        yield Order.objects.select_for_update().get(pk=pk)
    close_old_connections()


@DBOS.step()
def reserve_stock(pk: int) -> bool:
    with locked(pk) as order:
        if order.status != Order.Status.RESERVED:
            available = Product.objects.filter(pk=order.product_id, stock__gte=order.quantity)
            expect("products in stock", available.update(stock=F("stock") - order.quantity), 1)
            order.status = Order.Status.RESERVED
            order.save()
    return order.needs_approval


@DBOS.step(retries_allowed=True, max_attempts=6)
def charge(pk: int) -> str:
    order = Order.objects.get(pk=pk)
    key = order.payment_reference
    receipt = gateway.charge(order.card, order.total, reference=key, key=key)
    close_old_connections()
    return receipt


@DBOS.step()
def settle(pk: int, answer: bool) -> bool:
    with locked(pk) as order:
        if order.confirmation is None:
            order.confirmation = answer
            order.save(update_fields=["confirmation"])
    return bool(order.confirmation)


@DBOS.step()
def label() -> tuple[str, datetime]:
    return f"TRK-{uuid4().hex[:10].upper()}", timezone.now()


@DBOS.workflow()
def ship(pk: int, tracking_code: str, now: datetime) -> str:
    email, tracking_code = dispatch(pk, tracking_code, now)
    subject, body = f"Order {pk} is on its way", f"Tracking code: {tracking_code}"
    DBOS.enqueue_workflow("mail", mail, email, subject, body)
    return tracking_code


@DBOS.step()
def dispatch(pk: int, tracking_code: str, now: datetime) -> tuple[str, str]:
    with locked(pk) as order:
        if order.status == Order.Status.RESERVED:
            order.status = Order.Status.SHIPPED
            order.tracking_code, order.shipped_at = tracking_code, now
            order.save()
    return order.email, order.tracking_code


@DBOS.workflow()
def mail(to: str, subject: str, body: str) -> None:
    """A workflow with no step, to spare it a checkpoint."""
    send_mail(subject, body, None, [to])
