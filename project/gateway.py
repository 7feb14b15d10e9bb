"""A pretend payment gateway. Like a real one, it charges once for each idempotency key.

The card decides how a charge goes. On top of that, the setting GATEWAY_FAILURE_RATE is the share
of answers that get lost after the money has moved: the case that the key exists for.
"""

import random
from decimal import Decimal

from django.conf import settings
from django.db import models, transaction

FLAKY_TIMEOUTS = 2


class Card(models.TextChoices):
    """The test cards."""

    GOOD = "good", "A good card"
    FLAKY = "flaky", "A card that times out twice"
    DECLINED = "declined", "A card that is declined"


class Charge(models.Model):
    """The gateway's ledger. A real gateway keeps this on its own side."""

    key = models.CharField(unique=True)
    reference = models.CharField(db_index=True)
    amount = models.DecimalField(max_digits=10, decimal_places=2)
    requests = models.PositiveIntegerField(default=0)
    captured = models.BooleanField(default=False)
    refunded = models.BooleanField(default=False)

    def __str__(self) -> str:
        return f"ch_{self.pk:06}"


class GatewayTimeout(ConnectionError):
    """No answer came, so the card may or may not have been charged."""


class CardDeclined(Exception):
    """The bank said no. Asking again at once is no use."""


def charge(card: str, amount: Decimal, *, reference: str, key: str) -> str:
    """Take the money and return the receipt's number."""
    with transaction.atomic():
        entry, _ = Charge.objects.select_for_update().get_or_create(
            key=key, defaults={"reference": reference, "amount": amount}
        )
        entry.requests += 1
        entry.captured |= card != Card.DECLINED
        entry.save()
    flaky = card == Card.FLAKY and entry.requests <= FLAKY_TIMEOUTS
    if flaky or random.random() < settings.GATEWAY_FAILURE_RATE:
        raise GatewayTimeout("The payment gateway did not answer.")
    if not entry.captured:
        raise CardDeclined("The card was declined.")
    return str(entry)


def refund(reference: str) -> None:
    """Give back whatever was charged under this reference, which may be nothing."""
    Charge.objects.filter(reference=reference, captured=True).update(refunded=True)
