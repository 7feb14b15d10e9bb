"""Django signals about workflows. Each follows its commit, and none is sent again on replay.

The sender is the workflow's name, and every signal carries ``workflow_id`` and ``name``. A crash
between the commit and the signal loses the signal, so what must happen belongs in a step.
"""

from django.dispatch import Signal

workflow_started = Signal()
workflow_succeeded = Signal()
#: Also carries ``exception``.
workflow_failed = Signal()
workflow_cancelled = Signal()
#: Also carries ``reason``, a sentence.
workflow_blocked = Signal()
#: One attempt of a step has returned or raised. Also carries ``step``, ``step_id``, ``attempt``,
#: ``seconds`` and ``exception``. Unlike the others, it comes before the checkpoint.
step_attempted = Signal()
