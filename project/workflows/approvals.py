"""Waiting for people: days for a manager, and an hour for the customer. No wait holds a thread.

These functions are parts of the checkout's body, so cancelling the checkout ends them too.
"""

from datetime import timedelta

import dbos_django as dbos
from project.mail import MANAGER, OWNER, send_email
from project.models.orders import CONFIRMATION, DECISION, Order

# Whom to ask, how, and how long to wait for an answer.
REQUESTS = [
    (MANAGER, "Please approve", timedelta(days=1)),
    (MANAGER, "Reminder: please approve", timedelta(days=2)),
    (OWNER, "Escalated: please approve", timedelta(days=4)),
]


def is_approved(order: Order) -> bool:
    """Asks, reminds and escalates. A week of silence is a no."""
    for to, request, patience in REQUESTS:
        send_email.start(to, f"{request} order {order.pk}", "Decide in the admin, under Orders.")
        if (decision := dbos.recv(DECISION, timeout=patience, default=None)) is not None:
            return settle(order, DECISION, decision)
    return settle(order, DECISION, False)


def is_confirmed(order: Order) -> bool:
    confirmation = dbos.recv(CONFIRMATION, timeout=timedelta(hours=1), default=False)
    return settle(order, CONFIRMATION, confirmation)


@dbos.transaction
def settle(order: Order, question: dbos.Topic[bool], answer: bool) -> bool:
    """Closes a question. Somebody who answered just as the time ran out has still answered."""
    order.answer(question, answer)
    return bool(getattr(order, question.name))
