from decimal import Decimal

from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models

APPROVAL_THRESHOLD = Decimal(500)


class Card(models.TextChoices):
    """The pretend gateway's test cards."""

    GOOD = "good", "A good card"
    FLAKY = "flaky", "A card that times out twice"
    DECLINED = "declined", "A card that is declined"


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


class Order(models.Model):
    class Status(models.TextChoices):
        PLACED = "placed"
        RESERVED = "reserved"
        SHIPPED = "shipped"
        CANCELLED = "cancelled"

    customer = models.UUIDField(db_index=True, help_text="Kept in the customer's session.")
    email = models.EmailField()
    product = models.ForeignKey(Product, on_delete=models.PROTECT)
    quantity = models.PositiveSmallIntegerField(
        default=1, validators=[MinValueValidator(1), MaxValueValidator(10)]
    )
    total = models.DecimalField(max_digits=10, decimal_places=2)
    card = models.CharField(choices=Card, default=Card.GOOD)
    status = models.CharField(choices=Status, default=Status.PLACED)
    tracking_code = models.CharField(blank=True)
    placed_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"Order {self.pk}"

    @property
    def workflow_id(self) -> str:
        return f"order-{self.pk}"


class Invoice(models.Model):
    """An overdue bill. Adding one in the admin starts its dunning."""

    class Status(models.TextChoices):
        OVERDUE = "overdue"
        PAID = "paid"
        WRITTEN_OFF = "written_off"

    email = models.EmailField()
    amount = models.DecimalField(max_digits=10, decimal_places=2, validators=[MinValueValidator(0)])
    card = models.CharField(choices=Card, default=Card.DECLINED)
    status = models.CharField(choices=Status, default=Status.OVERDUE, editable=False)

    def __str__(self) -> str:
        return f"Invoice {self.pk}"

    @property
    def workflow_id(self) -> str:
        return f"invoice-{self.pk}"


class SalesReport(models.Model):
    until = models.DateTimeField("24 hours until", unique=True)
    orders = models.PositiveIntegerField()
    revenue = models.DecimalField(max_digits=14, decimal_places=2)

    class Meta:
        ordering = ["-until"]

    def __str__(self) -> str:
        return f"Sales until {self.until:%Y-%m-%d %H:%M}"


class Charge(models.Model):
    """The pretend gateway's ledger. A real gateway keeps this on its own side."""

    key = models.CharField(unique=True)
    reference = models.CharField(db_index=True)
    amount = models.DecimalField(max_digits=10, decimal_places=2)
    requests = models.PositiveIntegerField(default=0)
    captured = models.BooleanField(default=False)
    refunded = models.BooleanField(default=False)

    def __str__(self) -> str:
        return f"ch_{self.pk:06}"
