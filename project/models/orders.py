"""Products, orders and the reports of their sales. ``project.workflows.orders`` moves an order."""

from decimal import Decimal

from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models, transaction

import dbos_django as dbos
from dbos_django.models import WorkflowQuerySet, WorkflowStatus
from project.gateway import Card

APPROVAL_THRESHOLD = Decimal(500)
CHECKOUT = "shop.checkout"

# The question that a checkout asks the customer. It has the name of the field for its answer.
CONFIRMATION = dbos.Topic[bool]("confirmation")


class Product(models.Model):
    class Picture(models.TextChoices):
        BEANS = "beans"
        MUG = "mug"
        KETTLE = "kettle"
        MACHINE = "machine"

    name = models.CharField(max_length=100)
    description = models.CharField(max_length=200, blank=True)
    picture = models.CharField(choices=Picture, default=Picture.BEANS)
    price = models.DecimalField(max_digits=8, decimal_places=2, validators=[MinValueValidator(0)])
    stock = models.PositiveIntegerField()

    class Meta:
        ordering = ["price"]

    def __str__(self) -> str:
        return self.name


class SalesReport(models.Model):
    """The orders that were shipped before ``until``, and are in no other report."""

    until = models.DateTimeField(unique=True)
    orders = models.PositiveIntegerField(default=0)
    revenue = models.DecimalField(max_digits=14, decimal_places=2, default=0)

    class Meta:
        ordering = ["-until"]

    def __str__(self) -> str:
        return f"Sales until {self.until:%Y-%m-%d %H:%M}"


class Order(models.Model):
    """An order holds its own state, so it stays right if an operator forks its workflow."""

    class Status(models.TextChoices):
        PLACED = "placed"
        RESERVED = "reserved"
        SHIPPED = "shipped"
        CANCELLED = "cancelled"

    customer = models.UUIDField(db_index=True, help_text="Kept in a cookie of the customer's.")
    submission = models.UUIDField(
        null=True, unique=True, help_text="The same if the order form is sent twice."
    )
    email = models.EmailField()
    product = models.ForeignKey(Product, on_delete=models.PROTECT)
    quantity = models.PositiveSmallIntegerField(
        default=1, validators=[MinValueValidator(1), MaxValueValidator(10)]
    )
    total = models.DecimalField(max_digits=10, decimal_places=2)
    card = models.CharField(choices=Card, default=Card.GOOD)
    status = models.CharField(choices=Status, default=Status.PLACED)
    decision = models.BooleanField("approved", null=True)
    confirmation = models.BooleanField("confirmed", null=True)
    reopenings = models.PositiveSmallIntegerField(
        db_default=0, help_text="How often an operator has run it again after it was cancelled."
    )
    tracking_code = models.CharField(blank=True)
    placed_at = models.DateTimeField(auto_now_add=True)
    shipped_at = models.DateTimeField(null=True)
    report = models.ForeignKey(SalesReport, models.PROTECT, null=True, related_name="sales")

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"Order {self.pk}"

    @property
    def workflow_id(self) -> str:
        """The id of its first checkout. A fork has another."""
        return f"order-{self.pk}"

    @property
    def payment_reference(self) -> str:
        """Names its one payment. After a cancel has refunded that, a reopened order pays anew."""
        return f"order-{self.pk}-{self.reopenings}" if self.reopenings else f"order-{self.pk}"

    @property
    def needs_approval(self) -> bool:
        return self.total >= APPROVAL_THRESHOLD

    @property
    def is_open(self) -> bool:
        return self.status in (Order.Status.PLACED, Order.Status.RESERVED)

    def checkouts(self) -> WorkflowQuerySet:
        """Its checkout and any forks of it, the newest first."""
        return WorkflowStatus.objects.about(self).filter(name=CHECKOUT).order_by("-created_at")

    def current_workflow_id(self) -> str:
        """The id of the checkout that has shipped it or is working on it, or else of the last."""
        checkouts = self.checkouts()
        shipped = checkouts.filter(status=dbos.Status.SUCCESS)
        current = shipped.first() or checkouts.live().first() or checkouts.first()
        return current.pk if current else self.workflow_id

    @transaction.atomic
    def answer(self, question: dbos.Topic[bool], answer: bool) -> bool | None:
        """Answers a question, and returns the answer that counts, or None if it is too late.

        The first answer counts. The row decides which that is, so the caller knows at once, even
        while no worker runs. The message only has to wake the checkout.
        """
        self.refresh_from_db(from_queryset=Order.objects.select_for_update())
        waiting = self.checkouts().live()
        if not (self.is_open and waiting):
            return None
        if getattr(self, question.name) is None:
            setattr(self, question.name, answer)
            self.save(update_fields=[question.name])
            others = waiting.exclude(pk=dbos.current().workflow_id)
            dbos.send_many([(workflow.pk, answer, question) for workflow in others])
        return bool(getattr(self, question.name))
