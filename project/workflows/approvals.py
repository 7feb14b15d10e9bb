"""Waiting days for a person, with a reminder and an escalation. The wait holds no thread."""

from datetime import timedelta

import dbos_django as dbos
from project.workflows.mail import MANAGER, OWNER, send_email

DECISION = dbos.Topic[bool]("decision")

# Whom to ask, how, and how long to wait for an answer.
REQUESTS = [
    (MANAGER, "Please approve", timedelta(days=1)),
    (MANAGER, "Reminder: please approve", timedelta(days=2)),
    (OWNER, "Escalated: please approve", timedelta(days=4)),
]


def approval_id(order_id: int) -> str:
    return f"order-{order_id}-approval"


@dbos.workflow(name="shop.approval")
def approval(order_id: int) -> bool:
    """Whether the order may go ahead. A week of silence is a no."""
    for to, request, patience in REQUESTS:
        send_email.start(to, f"{request} order {order_id}", "Decide in the admin, under Orders.")
        decision = dbos.recv(DECISION, timeout=patience, default=None)
        if decision is not None:
            return decision
    return False
