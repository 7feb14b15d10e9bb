"""Models whose methods are workflows and steps.

They are not in ``tests.app.models``, which the first release must be able to import too. Their
tables exist because pytest imports this module before it creates the database.
"""

from uuid import uuid4

from django.db import models

import dbos_django as dbos
from tests.support.common import note


class OpenWallets(models.Manager):
    def get_queryset(self):
        return super().get_queryset().filter(closed=False)


class Wallet(models.Model):
    """It has a UUID key, and a default manager that filters."""

    FEE = 1

    id = models.UUIDField(primary_key=True, default=uuid4)
    owner = models.TextField(default="")
    balance = models.IntegerField(default=0)
    closed = models.BooleanField(default=False)

    objects = OpenWallets()

    class Meta:
        app_label = "app"

    def __str__(self):
        return f"{self.owner}'s wallet"

    def after_fee(self, amount):
        return amount - self.FEE

    @dbos.transaction
    def add(self, amount):
        self.balance += amount
        self.save()
        return self.balance

    @dbos.step
    async def read(self):
        return self.balance

    @dbos.workflow
    def top_up(self, amount, fail=False):
        dbos.compensate(self.add, -self.after_fee(amount))
        balance = self.add(self.after_fee(amount))
        if fail:
            raise ValueError("declined")
        return balance

    @dbos.workflow
    async def double(self):
        return await self.add(await self.read())

    @dbos.workflow
    def count_down(self, times):
        self.add(1)
        if times > 1:
            # Passing self is optional.
            dbos.continue_as_new(*([self] if times % 2 else []), times - 1)

    @dbos.workflow
    def statement(self, tick, account):
        return self.add(1), account

    @dbos.workflow(exclusive=True)
    def hold(self, label, then=None):
        """Holds the lock until it gets a message."""
        note("turns", label)
        if then == "compensate":
            dbos.compensate(note, "turns", f"undo {label}")
        if dbos.recv() == "fail":
            note("turns", f"{label} fails")
            raise ValueError(label)
        if then == "continue":
            dbos.continue_as_new(f"{label} again")

    @dbos.workflow(exclusive=True)
    async def visit(self, label):
        return await note("turns", label)


class GiftWallet(Wallet):
    FEE = 0

    class Meta:
        app_label = "app"
        proxy = True


class SharedWallet(Wallet):
    members = models.IntegerField(default=2)

    class Meta:
        app_label = "app"

    @dbos.workflow
    def top_up(self, amount):
        return super().top_up(amount * 2)


class Seat(models.Model):
    pk = models.CompositePrimaryKey("day", "number")
    day = models.DateField()
    number = models.IntegerField()
    guest = models.TextField(default="")
    ticket = models.FileField()

    class Meta:
        app_label = "app"
