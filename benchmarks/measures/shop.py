"""The example shop's checkout, from a placed order to its mail.

A checkout reserves stock, charges a card, receives the customer's confirmation, sleeps for a
second, ships on a queue of ten at a time, and queues a mail. It announces five stages, each with an
event and a stream value. The orders are confirmed before the worker starts.
"""

from typing import TYPE_CHECKING
from uuid import uuid4

from django.db import transaction
from django.db.models import Sum

from ..contenders.base import expect
from ..rows import Figures
from . import pace

if TYPE_CHECKING:
    from ..contenders.shops import Shop

_PRODUCTS = 100


def checkouts(shop: "Shop", size: int) -> Figures:
    from project.gateway import Charge
    from project.models.orders import Order, Product

    products = Product.objects.bulk_create(
        Product(name=f"Product {number}", price=14, stock=size) for number in range(_PRODUCTS)
    )
    orders = Order.objects.bulk_create(
        Order(
            customer=uuid4(),
            email="you@example.com",
            product=products[number % _PRODUCTS],
            total=14,
            confirmation=True,
        )
        for number in range(size)
    )
    with transaction.atomic():
        for order in orders:
            shop.check_out(order)
    with shop.workers():
        # The dispatch and the mail are workflows too.
        shop.wait_until(lambda: shop.is_idle() and shop.count("SUCCESS") == 3 * size)

    ids = [order.workflow_id for order in orders]
    shipped = Order.objects.filter(status=Order.Status.SHIPPED).order_by("pk")
    expect("tracking codes", shop.results(ids), [order.tracking_code for order in shipped])
    expect("single charges", Charge.objects.filter(captured=True, requests=1).count(), size)
    expect("stock", Product.objects.aggregate(left=Sum("stock"))["left"], (_PRODUCTS - 1) * size)
    expect("journal entries", shop.value(f"SELECT count(*) FROM {shop.prefix}streams"), 5 * size)
    # The first checkpoint marks the beginning, since a workflow that was woken is claimed again.
    span = shop.value(
        f"""
        SELECT (SELECT max(completed_at) FROM {shop.prefix}workflow_status)
            - (SELECT min(started_at_epoch_ms) FROM {shop.prefix}operation_outputs)
        """
    )
    return pace(size, span / 1000)
