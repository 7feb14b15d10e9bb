"""Closes the orders whose checkout was cancelled or deleted before it began.

Such a checkout has registered no compensation, so its order would stay "placed" for ever.
"""

from datetime import datetime
from typing import Any

from django.dispatch import receiver

import dbos_django as dbos
from dbos_django.signals import workflow_cancelled
from project.models.orders import CHECKOUT, Order


@receiver(workflow_cancelled, sender=CHECKOUT)
def on_cancel(workflow_id: str, **kwargs: Any) -> None:
    """Closes the order at once, even while no worker runs."""
    if (pk := workflow_id.removeprefix("order-")).isdecimal():
        for order in Order.objects.filter(pk=int(pk)):
            close_if_abandoned(order)


@dbos.schedule("0 3 * * *")
@dbos.workflow(name="shop.close_abandoned_orders")
def close_abandoned_orders(tick: datetime) -> int:
    """Finds the rest: a crash can lose a signal, and a delete sends none. Returns how many."""
    return sum(dbos.map(close_if_abandoned, placed_orders(), concurrency=5))


@dbos.step
def placed_orders() -> list[Order]:
    return list(Order.objects.filter(status=Order.Status.PLACED))


@dbos.transaction(name="shop.close_if_abandoned")
def close_if_abandoned(order: Order) -> bool:
    """An order that is only placed has no stock or money to put back."""
    if order.checkouts().live().exists():
        return False
    placed = Order.objects.filter(pk=order.pk, status=Order.Status.PLACED)
    return placed.update(status=Order.Status.CANCELLED) > 0
