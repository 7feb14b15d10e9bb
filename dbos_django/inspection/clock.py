"""Reads the database's clock, which every stored time is measured by."""

from ..db import clock
from ..db.django_connection import DjangoConnection


def now() -> int:
    """Returns epoch milliseconds. Raises ``SetupError`` if the app has not been migrated."""
    return clock.now(DjangoConnection())
