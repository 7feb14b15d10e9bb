"""The example shop on both engines. They have its models and its gateway in common."""

import os
from abc import abstractmethod
from importlib import import_module
from typing import TYPE_CHECKING

import dbos_django as dbos

from .. import site
from . import SHOP
from .base import Engine
from .ours import Ours
from .stock import Stock

if TYPE_CHECKING:
    from project.models import Order

os.environ[SHOP] = "yes"


class Shop(Engine):
    @abstractmethod
    def check_out(self, order: "Order") -> None:
        """Starts the order's checkout, and sends the customer's confirmation ahead."""


class OurShop(Ours, Shop):
    def install(self) -> None:
        super().install()
        # The mail provider's quota would set the pace. This one is counted, but never reached.
        dbos.queues.update("mail", rate_limit=(100_000, 1))

    def check_out(self, order: "Order") -> None:
        orders = import_module("project.workflows.orders")
        orders.checkout.using(id=order.workflow_id).start(order)
        dbos.send(order.workflow_id, True, "confirmation")


class StockShop(Stock, Shop):
    def __init__(self) -> None:
        super().__init__()
        site.set_up()

    def check_out(self, order: "Order") -> None:
        id = order.workflow_id
        self._client.enqueue(
            {"workflow_name": "checkout", "queue_name": "default", "workflow_id": id}, order.pk
        )
        self._client.send(id, True, "confirmation")
