"""What events and streams share: who may publish, and how readers are woken."""

from typing import NamedTuple

from ..db.statements import WATCHED, Statement
from ..engine.durable_call import DurableCall
from ..errors import UsageError

WAKE_WAITERS = (
    "woken AS (INSERT INTO dbos_wakeups (workflow_uuid) SELECT id FROM writer WHERE watched)"
)


def statements_for(name: str, rest: str) -> dict[bool, Statement]:
    """Two forms of a statement, by whether the transaction is brief.

    A brief one locks the row, which orders it with a waiter that is setting the flag. A step's own
    transaction may be long and must hold up no cancel, so it assumes that somebody waits.
    """
    return {
        brief: Statement(
            name + "_unlocked" * (not brief),
            f"""
            WITH writer AS MATERIALIZED (
                SELECT workflow_uuid AS id, {WATCHED if brief else "true"} AS watched
                FROM dbos_workflow_status w WHERE workflow_uuid = %(id)s::text
                FOR {"NO KEY UPDATE" if brief else "KEY SHARE"}
            ),
            {WAKE_WAITERS},
            {rest}
            """,
        )
        for brief in (True, False)
    }


class Publisher(NamedTuple):
    id: str
    step: int
    brief: bool = True


def publisher_of(call: DurableCall) -> Publisher:
    if (run := call.caller) is None:
        raise UsageError(f"dbos.{call.what}() belongs in a workflow or in one of its steps.")
    if (step := call.scope) is not None:
        return Publisher(run.id, step.step_id, brief=not step.transactional)
    return Publisher(run.id, call.id)
