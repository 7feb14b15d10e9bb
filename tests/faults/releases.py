"""The workflows whose code a deploy changes. Two settings stand in for the edits to the source."""

from dataclasses import make_dataclass

from django.conf import settings

import dbos_django as dbos

from .workflows import Kind, add, book

# Each release adds a class, which workers of earlier releases cannot import.
for _number in range(settings.RELEASE + 1):
    Receipt = make_dataclass(f"Receipt{_number}", ["amount"])
    Receipt.__module__ = __name__
    globals()[Receipt.__name__] = Receipt


@dbos.step
def write_receipt(n):
    return Receipt(n)


@dbos.workflow
def receipted(n):
    receipt = write_receipt(n)
    dbos.sleep(0.5)
    book("paid")
    return receipt.amount


@dbos.workflow
def extended(n):
    """Each release appends a step and a wait."""
    book("paid")
    for release in range(settings.RELEASE + 1):
        add(n, release)
        dbos.sleep(0.4 if release == settings.RELEASE else 0.06)
    return n


def amount_of(n):
    return {"amount": n}["amont" if settings.TYPO else "amount"]


@dbos.step
def weigh(n):
    return n.conjugat() if settings.TYPO else n.conjugate()


@dbos.workflow
def checkout(n):
    """A bad release has a typo in its body, and one in its step."""
    dbos.compensate(book, "refunded")
    book("paid")
    dbos.sleep(0.2)
    amount = amount_of(n) if n % 2 else weigh(n)
    book("shipped")
    return amount


@dbos.workflow
def packer(n):
    return amount_of(n) if n % 2 else weigh(n)


@dbos.workflow
def delegator(n):
    """The typos are in its child, which has nothing of its own to compensate."""
    dbos.compensate(book, "refunded")
    book("paid")
    amount = packer.start(n).result()
    book("shipped")
    return amount


CHANGED = [Kind(receipted, 2, "paid"), Kind(extended, 2, "paid")]
MISSPELT = [
    Kind(checkout, 2, "paid,shipped"),
    Kind(delegator, 1, "paid,shipped", size=2, talks=True),
]
