"""Finds the *holders* of a workflow: those whose history has started it or has read its result."""

from typing import TypedDict

from ...db.statements import LIVE, Database, Statement, among, each
from ...serialization.formats import REDACTED
from ...status import StepName
from ..lifecycle import targets


class Copy(TypedDict):
    """A checkpoint that has another workflow's result or error."""

    id: str
    step: int


def _holds(id: str) -> str:
    """Returns a query for the checkpoints that refer to a workflow, and whether each is a copy.

    The checkpoint of a queued step or of a map does not name its children. It is found through the
    record of the call, and a fork's copy of it by its time.
    """
    return f"""
        WITH RECURSIVE calls(holder, step) AS (
            SELECT workflow_uuid, function_id FROM dbos_step_attempts WHERE call_id = (
                SELECT call_id FROM dbos_workflow_status WHERE workflow_uuid = {id}
            )
            UNION
            SELECT fork, step FROM calls, LATERAL (
                SELECT workflow_uuid AS fork FROM dbos_workflow_status WHERE forked_from = holder
                OFFSET 0
            ) forks
            WHERE {_completed_at("fork")} = {_completed_at("holder")}
        )
        SELECT holder, step, true AS is_copy FROM calls
        UNION ALL
        SELECT workflow_uuid, function_id, function_name IN (
            '{StepName.RESULT}', '{StepName.SELECT}', '{StepName.GET_EVENT}'
        )
        FROM dbos_operation_outputs WHERE child_workflow_id = {id}
        OFFSET 0
    """


def _completed_at(id: str) -> str:
    return f"""(
        SELECT completed_at_epoch_ms FROM dbos_operation_outputs
        WHERE workflow_uuid = {id} AND function_id = step
    )"""


def _status(id: str) -> str:
    return f"(SELECT status FROM dbos_workflow_status WHERE workflow_uuid = {id})"


_ARE_LIVE = Statement(
    "are_live",
    f"""
    SELECT workflow_uuid, status IN {LIVE} FROM dbos_workflow_status
    WHERE workflow_uuid = {among("ids")}
    """,
)


def split_by_status(db: Database, ids: list[str]) -> tuple[list[str], list[str]]:
    """Returns the ids of the live workflows, and those of the ended ones."""
    rows = db.run(_ARE_LIVE, ids=ids)
    return [id for id, live in rows if live], [id for id, live in rows if not live]


# A live workflow also needs what its ended children hold. One that failed may be retried, and the
# result of one that has a copy would be removed too.
_NEEDED = Statement(
    "needed_by_live_workflows",
    f"""
    WITH RECURSIVE reached(origin, id, live) AS (
        SELECT id, id COLLATE "C", false FROM {each("ids")} id
        UNION
        SELECT origin, holder, status IN {LIVE}
        FROM reached, LATERAL ({_holds("reached.id")}) hold,
            LATERAL (SELECT {_status("holder")} AS status OFFSET 0) its
        WHERE NOT live AND (is_copy OR status <> 'SUCCESS')
    )
    SELECT DISTINCT origin FROM reached
    WHERE live OR EXISTS (SELECT FROM dbos_waiters WHERE target_uuid = reached.id OFFSET 0)
    """,
)


def needed_by_live_workflows(db: Database, ids: list[str]) -> set[str]:
    """Returns those of the ended workflows whose payloads a live one may read, or replay."""
    return {id for (id,) in db.run(_NEEDED, ids=ids)}


#: The errors that ``result()`` makes up itself, which name only a workflow's id.
_BLANK_ERRORS = "WorkflowCancelled|DeadlineExceeded|TooManyRecoveries|WorkflowRedacted"
#: None, as ``result()``, ``select()`` and ``map()`` save it.
_BLANK_OUTPUTS = r"""null|\[\d+,null\]|\[(?:"null",?)*\]"""

_COPIES = Statement(
    "copies_of_results",
    f"""
    SELECT holder, step FROM (
        SELECT holder, step, bool_or(id = {among("filled")}) AS is_filled
        FROM {each("ids")} id, LATERAL ({_holds("id")}) hold WHERE is_copy GROUP BY holder, step
        OFFSET 0
    ) found
    WHERE is_filled OR EXISTS (
        SELECT FROM dbos_operation_outputs
        WHERE workflow_uuid = holder AND function_id = step
            AND serialization IS DISTINCT FROM '{REDACTED}'
            AND (output !~ '^(?:{_BLANK_OUTPUTS})$' OR error !~ '^."name":"(?:{_BLANK_ERRORS})"')
        OFFSET 0
    )
    """,
)


def copies(db: Database, ids: list[str], filled: list[str]) -> list[Copy]:
    """Returns the copies of these workflows' results, and locks the workflows that have them.

    Those in ``filled`` had more than None as their outcome. A copy of another's counts only if it
    is not blank itself, as when it was made before that workflow was retried or rewound.

    A holder that has just been resumed is left out, since it is about to replay its copy.
    """
    rows = db.run(_COPIES, ids=ids, filled=filled)
    ended = {each.id for each in targets.lock(db, list({id for id, _ in rows})) if not each.live}
    return [{"id": id, "step": step} for id, step in rows if id in ended]
