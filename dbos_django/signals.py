"""Defines the Django signals that are sent during a workflow's life.

Each is sent after the change has committed, and is not sent again on a replay. The sender is the
workflow's name, and every signal has the arguments ``workflow_id`` and ``name``.

A crash between the commit and the signal loses the signal, so put work that must happen in a step.
"""

from functools import cache
from typing import Any

from django.dispatch import Signal


@cache
def _interned(name: str) -> str:
    """Returns the same object for all equal names, because Django compares senders by identity."""
    return name


def sender_of(workflow: Any) -> str | None:
    """Returns the sender that is used for a workflow, given the workflow or its name."""
    return None if workflow is None else _interned(getattr(workflow, "name", workflow))


class WorkflowSignal(Signal):
    """A signal whose ``sender=`` filter accepts a workflow or a workflow's name."""

    def connect(self, receiver: Any, sender: Any = None, *args: Any, **kwargs: Any) -> None:
        super().connect(receiver, sender_of(sender), *args, **kwargs)

    def disconnect(
        self, receiver: Any = None, sender: Any = None, dispatch_uid: Any = None
    ) -> bool:
        return super().disconnect(receiver, sender_of(sender), dispatch_uid)


workflow_started = WorkflowSignal()
#: The workflow continues after its worker died. ``crashes`` is how many times in a row.
workflow_recovered = WorkflowSignal()
workflow_succeeded = WorkflowSignal()
#: It also has the argument ``exception``.
workflow_failed = WorkflowSignal()
workflow_cancelled = WorkflowSignal()
#: It also has ``reason``, a description, and ``exception`` if one was the cause.
workflow_blocked = WorkflowSignal()
#: One attempt of a step has returned or raised. It also has ``step``, ``step_id``, ``attempt``,
#: ``seconds`` and ``exception``. Unlike the other signals, it does not wait for a commit.
step_attempted = WorkflowSignal()
