"""Waiting for people: days for a manager, and an hour for the customer. No wait holds a thread.

These functions are parts of the checkout's body, so cancelling the checkout ends them too.
"""

from datetime import timedelta

import dbos_django as dbos
from dbos_django import inbox
from project.apps import MANAGERS, OWNERS
from project.forms import DecisionForm
from project.models.orders import CONFIRMATION, Order

DAY = timedelta(days=1)


def is_approved(order: Order) -> bool:
    """Asks and reminds the managers, and then the owners. A week of silence is a no."""
    for group, request, days in [(MANAGERS, "Approve", 3), (OWNERS, "Escalated: approve", 4)]:
        title = f"{request} order {order.pk}"
        if answer := inbox.assign(
            DecisionForm, group, title, timeout=days * DAY, remind_every=2 * DAY, default=None
        ):
            return record_decision(order, answer.data["approved"])
    return record_decision(order, False)


@dbos.transaction
def record_decision(order: Order, approved: bool) -> bool:
    """A fork of the checkout asks too, and the first decision counts."""
    if order.decision is None:
        order.decision = approved
        order.save()
    return order.decision


def is_confirmed(order: Order) -> bool:
    confirmation = dbos.recv(CONFIRMATION, timeout=timedelta(hours=1), default=False)
    return settle(order, CONFIRMATION, confirmation)


@dbos.transaction
def settle(order: Order, question: dbos.Topic[bool], answer: bool) -> bool:
    """Closes a question. Somebody who answered just as the time ran out has still answered."""
    order.answer(question, answer)
    return bool(getattr(order, question.name))
