"""The code that events and streams share: finding who is publishing, and waking the readers.

Both are published by a workflow's body or by one of its steps, and others may be waiting for them.
"""

from typing import NamedTuple

from ..db.statements import MAY_HAVE_WAITERS, Statement
from ..engine.durable_call import DurableCall
from ..errors import UsageError


class Publisher(NamedTuple):
    """A publisher identifies the workflow and the step that an event or stream value is from."""

    id: str
    step: int
    #: False inside a ``@transaction`` step. See ``statements_for``.
    locks_row: bool = True


def publisher_of(call: DurableCall) -> Publisher:
    """Returns who is making the call. Only a body or a step can publish."""
    if (run := call.caller) is None:
        raise UsageError(f"dbos.{call.what}() belongs in a workflow or in one of its steps.")
    if (step := call.scope) is not None:
        # A queued step publishes for the workflow that has called it.
        id, _, step_id = run.acts_for or (run.id, None, step.step_id)
        return Publisher(id, step_id, locks_row=not step.transactional)
    return Publisher(run.id, call.id)


def statements_for(name: str, rest: str) -> dict[bool, Statement]:
    """Builds the two forms of a statement that publishes, keyed by ``Publisher.locks_row``.

    ``rest`` continues a WITH clause in which ``writer`` is the publishing workflow.

    The usual form locks the workflow's row. A reader that is about to suspend sets ``awaited`` on
    that row, so either the reader sees the new value or the publisher sees the flag and wakes it. A
    ``@transaction`` step may stay open for long, and that lock would hold up a cancel. Its form
    therefore takes a weaker lock, and always assumes that somebody is waiting.
    """
    return {
        locks_row: Statement(
            name + "_unlocked" * (not locks_row),
            f"""
            WITH writer AS MATERIALIZED (
                SELECT workflow_uuid AS id, {MAY_HAVE_WAITERS if locks_row else "true"} AS watched
                FROM dbos_workflow_status w WHERE workflow_uuid = %(id)s::text
                FOR {"NO KEY UPDATE" if locks_row else "KEY SHARE"}
            ),
            woken AS (INSERT INTO dbos_wakeups (workflow_uuid) SELECT id FROM writer WHERE watched),
            {rest}
            """,
        )
        for locks_row in (True, False)
    }
