"""What the steps of real work do. Every contender calls these same functions."""

import random
import time
from collections.abc import Callable
from typing import TypedDict

_TERMS = 900_000
_BODY = random.Random(0).randbytes(500).hex()
ACCOUNTS = 100


class Answer(TypedDict):
    """A service's answer, of about 1 kB."""

    number: int
    body: str


def compute(number: int) -> int:
    """Keeps the GIL for some tens of milliseconds, and returns ``number + 1``."""
    total = 0
    for term in range(_TERMS):
        total += 2 * term + 1
    return number + total // _TERMS**2  # The first n odd numbers add up to n squared.


def request(number: int) -> Answer:
    """Waits 100 ms for a pretend service, which adds one."""
    time.sleep(0.1)
    return {"number": number + 1, "body": _BODY}


def query(number: int, release: Callable[[], None] = lambda: None) -> Answer:
    """A request between an ORM read and an ORM write. ``release`` gives the connection back."""
    from .site.models import Account, Entry

    account = Account.objects.get(pk=number % ACCOUNTS)
    release()
    answer = request(number)
    Entry.objects.create(number=account.pk)
    release()
    return answer
