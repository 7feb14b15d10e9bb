"""Django signals about workflows. Each follows its commit, and none is sent again on replay.

The sender is the workflow's name, and every signal carries ``workflow_id`` and ``name``. A crash
between the commit and the signal loses the signal, so what must happen belongs in a step.
"""

from functools import cache
from typing import Any

from django.dispatch import Signal


@cache
def _the_one(name: str) -> str:
    """Django compares senders by identity, which two equal strings need not share."""
    return name


def sender_of(workflow: Any) -> str | None:
    """The sender for a workflow, or for its name."""
    return None if workflow is None else _the_one(getattr(workflow, "name", workflow))


class WorkflowSignal(Signal):
    """Its ``sender=`` filter takes a workflow, or a workflow's name."""

    def connect(self, receiver: Any, sender: Any = None, *args: Any, **kwargs: Any) -> None:
        super().connect(receiver, sender_of(sender), *args, **kwargs)

    def disconnect(
        self, receiver: Any = None, sender: Any = None, dispatch_uid: Any = None
    ) -> bool:
        return super().disconnect(receiver, sender_of(sender), dispatch_uid)


workflow_started = WorkflowSignal()
#: It goes on after its worker died. Also carries ``crashes``, how many times in a row.
workflow_recovered = WorkflowSignal()
workflow_succeeded = WorkflowSignal()
#: Also carries ``exception``.
workflow_failed = WorkflowSignal()
workflow_cancelled = WorkflowSignal()
#: Also carries ``reason``, a sentence, and ``exception`` if one was the cause.
workflow_blocked = WorkflowSignal()
#: One attempt of a step has returned or raised. Also carries ``step``, ``step_id``, ``attempt``,
#: ``seconds`` and ``exception``. Unlike the others, it does not wait for the checkpoint.
step_attempted = WorkflowSignal()
