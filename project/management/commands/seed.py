"""A past for the demo, so that the admin has something to show.

The shop's own workflows make it, on the engine's test clock set back a few days.
"""

import logging
import random
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from decimal import Decimal
from functools import partial
from typing import Any
from unittest import mock
from uuid import uuid4

from django.contrib.auth.models import Group, User
from django.core.management.base import BaseCommand, CommandError
from django.db import connection, transaction
from django.test import override_settings

import dbos_django as dbos
from dbos_django import inbox, testing
from dbos_django.models import WorkflowStatus
from project.apps import MANAGERS
from project.mail import OWNER, send_email
from project.models import Card, Invoice, Order, Product
from project.models.orders import CONFIRMATION
from project.workflows import checkout, orders

HOURS = 72
NAMES = ["ada", "bo", "chidi", "dana", "emil", "farah", "gus", "hana"]


class Command(BaseCommand):
    help = "Give an unused shop three days of orders, failures and repairs."

    def handle(self, *args: Any, **options: Any) -> None:
        if WorkflowStatus.objects.exists() or not Product.objects.exists():
            raise CommandError("This needs a shop that has products and has run no workflow yet.")
        with ExitStack() as stack:
            stack.enter_context(transaction.atomic())
            stack.enter_context(override_settings(GATEWAY_FAILURE_RATE=0))
            stack.enter_context(testing.mock_step(send_email, side_effect=deliver))
            logging.disable(logging.ERROR)
            stack.callback(logging.disable, logging.NOTSET)
            products = list(Product.objects.all())
            set_clock(-timedelta(hours=HOURS))
            History(products).play()
            set_clock(timedelta(0))
            Product.objects.bulk_update(products, ["stock"])  # The shelves are filled again.


def set_clock(offset: timedelta) -> None:
    with connection.cursor() as cursor:
        milliseconds = str(offset // timedelta(milliseconds=1))
        cursor.execute("SELECT set_config('dbos.clock_offset', %s, false)", [milliseconds])


def deliver(to: str, subject: str, body: str) -> None:
    if to.endswith(".invalid"):
        raise ValueError(f"The mail server refuses the address {to}.")


class History:
    def __init__(self, products: list[Product]) -> None:
        self.chance = random.Random(7)
        self.cheap, self.dear = products[:2], products[-1]

    def play(self) -> None:
        """Each scene has the number of hours ago at which it begins."""
        began, chance = testing.now(), self.chance
        scenes: list[tuple[float, Callable[[], object]]] = [
            *((chance.triangular(0.3, 23, 7), self.sale) for _ in range(26)),
            *((chance.uniform(24, 70), self.sale) for _ in range(4)),
            *((hours, partial(self.order, Card.DECLINED)) for hours in (19, 8.5, 8.2, 3, 1.4)),
            *((hours, partial(self.sale, Card.FLAKY)) for hours in (13, 5, 0.8)),
            *((hours, self.order) for hours in (16, 6, 0.2)),  # Never confirmed, so far.
            *((hours, partial(self.sale, domain="example.invalid")) for hours in (11, 2.5)),
            (71, self.invoice),
            (50, partial(self.invoice, Card.GOOD)),
            (30, partial(self.order, product=self.dear)),
            (21, self.approved),
            (14, self.cancelled),
            (9, self.repaired),
            (7, self.crashed),
            (4, self.blocked),
            (0.6, self.unserved),
            (0.4, self.delayed),
        ]
        for hours, scene in sorted(scenes, key=lambda entry: -entry[0]):
            due = began + timedelta(hours=HOURS - hours)
            testing.advance(max(due - testing.now(), timedelta(0)))
            scene()
        testing.drain()

    def order(
        self, card: str = Card.GOOD, product: Product | None = None, domain: str = "example.com"
    ) -> Order:
        product = product or self.chance.choice(self.cheap)
        order = Order.objects.create(
            customer=uuid4(),
            email=f"{self.chance.choice(NAMES)}@{domain}",
            product=product,
            total=product.price,
            card=card,
        )
        Order.objects.filter(pk=order.pk).update(placed_at=testing.now())
        channel = {"channel": self.chance.choice(["web", "web", "app"])}
        checkout.using(id=order.workflow_id, attributes=channel).start(order)
        return order

    def confirm(self, order: Order) -> None:
        testing.advance(self.chance.uniform(4, 9))
        order.answer(CONFIRMATION, True)

    def sale(self, card: str = Card.GOOD, domain: str = "example.com") -> None:
        self.confirm(self.order(card, domain=domain))

    def approved(self) -> None:
        order = self.order(product=self.dear)
        testing.advance(timedelta(minutes=12))
        manager = User.objects.get_or_create(username="maria")[0]
        manager.groups.add(Group.objects.get(name=MANAGERS))
        inbox.for_user(manager).about(order).get().submit(manager, {"approved": "yes"})
        self.confirm(order)

    def cancelled(self) -> None:
        order = self.order()
        testing.advance(timedelta(minutes=3))
        dbos.cancel(order.workflow_id)

    def repaired(self) -> None:
        order = self.order(Card.DECLINED)
        testing.advance(timedelta(minutes=5))
        Order.objects.filter(pk=order.pk).update(card=Card.GOOD)
        dbos.fork(order.workflow_id, new_id=f"{order.workflow_id}-again")
        self.confirm(order)

    def blocked(self) -> None:
        """An order that began under code in which a step had another name."""
        testing.drain()
        with mock.patch.object(orders.charge.definition, "name", "charge_card"):
            order = self.order()
            testing.drain()
        self.confirm(order)

    def crashed(self) -> None:
        """No process can die here, so its row is marked as after its last crash."""
        handle = send_email.start(OWNER, "The catalogue", "It is attached.")
        WorkflowStatus.objects.filter(pk=handle.id).update(recovery_attempts=11, on_trial=True)

    def invoice(self, card: str = Card.DECLINED) -> None:
        email = f"{self.chance.choice(NAMES)}@example.com"
        invoice = Invoice.objects.create(email=email, amount=Decimal(120), card=card)
        invoice.dunning.using(id=invoice.workflow_id).start()

    def unserved(self) -> None:
        """Work for a service that is not running."""
        dbos.queues.create("warehouse", concurrency=2)
        for product in self.cheap:
            dbos.named("warehouse.restock").using(queue="warehouse").start(product.pk)

    def delayed(self) -> None:
        later = send_email.using(id="newsletter", delay=timedelta(days=2))
        later.start("readers@example.com", "New beans", "They have arrived.")
