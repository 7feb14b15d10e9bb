"""What the tests of the example shop share."""

from decimal import Decimal
from uuid import uuid4

import pytest
from django.contrib.auth.models import Group, User
from django.urls import reverse

import dbos_django as dbos
from project.models import Card, Charge, Order, Product
from project.models.orders import CONFIRMATION
from project.workflows import checkout


@pytest.fixture
def product():
    return Product.objects.create(name="Kettle", price=Decimal(100), stock=10)


def member_of(group, name):
    user = User.objects.create_user(name, f"{name}@example.com", is_staff=True)
    user.groups.add(Group.objects.get(name=group))
    return user


def order_of(product, quantity=1, card=Card.GOOD, **fields):
    return Order.objects.create(
        customer=uuid4(),
        email="ann@example.com",
        product=product,
        quantity=quantity,
        total=product.price * quantity,
        card=card,
        **fields,
    )


def start(order):
    return checkout.using(id=order.workflow_id).start(order)


def confirm(handle):
    dbos.send(handle.id, True, CONFIRMATION)


def books():
    """The order's status, the stock, and each charge that was captured, with its refund."""
    charges = Charge.objects.filter(captured=True).order_by("pk").values_list("refunded", flat=True)
    return Order.objects.get().status, Product.objects.get().stock, list(charges)


def place(client, product, **fields):
    form = {"email": "ann@example.com", "product": product.pk, "quantity": 2, "card": "good"}
    return client.post(reverse("storefront"), form | fields)
