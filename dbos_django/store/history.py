"""Writing checkpoints and attempts, and reading them back for a replay."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from django.db import DatabaseError

from .db import WATCHED, Db, Statement, each, keyed
from .fence import Verdict, Write, fenced_batch, owned_by, verdicts
from .outcomes import Outcome


class Attempt(NamedTuple):
    """The latest failed attempt of an unfinished step or, as number 0, a wait that parked."""

    name: str
    number: int
    started: int
    due: int | None


@dataclass(slots=True)
class History:
    steps: dict[int, tuple[str, Outcome]] = field(default_factory=dict)
    unfinished: dict[int, Attempt] = field(default_factory=dict)


def checkpoint(step: int, name: str, outcome: Outcome, started: int, completed: int) -> Write:
    output, error, format, child = outcome
    return {
        "step": step,
        "name": name,
        "output": output,
        "error": error,
        "format": format,
        "child": child,
        "started": started,
        "completed": completed,
    }


_CHECKPOINT = """
    step int, name text, output text, error text, format text, child text,
    started bigint, completed bigint
"""
_INTO = """
    INSERT INTO dbos_operation_outputs (
        workflow_uuid, function_id, function_name, output, error, serialization,
        child_workflow_id, started_at_epoch_ms, completed_at_epoch_ms, retention_timestamp
    )
"""
_INSERT = f"""
    {_INTO} SELECT id, step, name, output, error, format, child, started, completed, completed
"""

# Under the fence, a conflict can only be this same write, sent again after a lost answer.
_WRITE_STEPS = fenced_batch(
    "write_steps", _CHECKPOINT, f"saved AS ({_INSERT} FROM owned ON CONFLICT DO NOTHING)"
)


def write_steps(db: Db, rows: list[Write]) -> dict[int, Verdict]:
    return verdicts(db.run(_WRITE_STEPS, rows=rows))


_SEAL = Statement(
    "seal",
    f"""
    WITH owned AS MATERIALIZED (
        SELECT w.workflow_uuid AS id FROM dbos_workflow_status w
        WHERE {owned_by("%(id)s::text", "%(owner)s::text")}
        FOR NO KEY UPDATE
    ),
    saved AS ({_INSERT} FROM owned, json_to_recordset(%(rows)s::json) AS r({_CHECKPOINT}))
    -- An error, so that a COMMIT which was sent along with this is not carried out.
    SELECT coalesce((SELECT true FROM owned), dbos_fenced(%(id)s::text))
    """,
)


def seal(db: Db, id: str, owner: str, checkpoints: list[Write]) -> bool:
    """Ends the open transaction's work with checkpoints, waiting for the row.

    False if the workflow is not ours, and the transaction can then only roll back.
    """
    try:
        db.run_last(_SEAL, id=id, owner=owner, rows=checkpoints)
    except DatabaseError as error:
        if getattr(error.__cause__, "sqlstate", None) != "55D01":
            raise
        return False
    return True


class Seal(TypedDict):
    """The parameters of ``OWNED`` and ``sealing``, with which one statement is a whole call."""

    caller: str
    owner: str
    step: int
    step_name: str
    now: int


#: The caller's row, if it is still the execution's and nobody holds it.
OWNED = f"""
    owned AS MATERIALIZED (
        SELECT workflow_uuid AS id, {WATCHED} AS watched FROM dbos_workflow_status w
        WHERE {owned_by("%(caller)s::text", "%(owner)s::text")} FOR NO KEY UPDATE SKIP LOCKED
    )
"""


def sealing(effect: str, *, child: str = "NULL") -> str:
    """The call's checkpoint, written if the CTE ``effect`` has a row."""
    return f"""
    sealed AS (
        {_INTO} SELECT %(caller)s::text, %(step)s::int, %(step_name)s::text, NULL, NULL, NULL,
            {child}, at, at, at
        FROM {effect}, (SELECT %(now)s::bigint AS at) clock
    )
    """


_HAS_STEP = Statement(
    "has_step",
    """
    SELECT true FROM dbos_operation_outputs
    WHERE workflow_uuid = %(id)s::text AND function_id = %(step)s::int
    """,
)


def has_step(db: Db, id: str, step: int) -> bool:
    return bool(db.run(_HAS_STEP, id=id, step=step))


REPLACE_ATTEMPT = """
    ON CONFLICT (workflow_uuid, function_id, attempt) DO UPDATE SET
        function_name = excluded.function_name, error = excluded.error,
        serialization = excluded.serialization, due_at_epoch_ms = excluded.due_at_epoch_ms,
        started_at_epoch_ms = excluded.started_at_epoch_ms,
        completed_at_epoch_ms = excluded.completed_at_epoch_ms
"""

_WRITE_ATTEMPTS = fenced_batch(
    "write_attempts",
    """step int, attempt int, name text, error text, format text,
    started bigint, completed bigint, due bigint""",
    f"""
    saved AS (
        INSERT INTO dbos_step_attempts (
            workflow_uuid, function_id, attempt, function_name, error, serialization,
            started_at_epoch_ms, completed_at_epoch_ms, due_at_epoch_ms
        )
        SELECT id, step, attempt, name, error, format, started, completed, due FROM owned
        {REPLACE_ATTEMPT}
    ),
    -- A deploy may have put another step in this place before any attempt succeeded.
    replaced AS (
        DELETE FROM dbos_step_attempts a USING owned
        WHERE a.workflow_uuid = {keyed("owned.id")} AND a.function_id = owned.step
            AND a.function_name <> owned.name AND a.attempt <> owned.attempt
    )
    """,
)


def write_attempts(db: Db, rows: list[Write]) -> dict[int, Verdict]:
    return verdicts(db.run(_WRITE_ATTEMPTS, rows=rows))


_READ = Statement(
    "read_history",
    f"""
    SELECT id, h.* FROM {each("ids")} id, LATERAL (
        SELECT function_id, function_name, output, error, serialization, child_workflow_id,
            NULL::int, NULL::bigint, NULL::bigint
        FROM dbos_operation_outputs WHERE workflow_uuid = id
        UNION ALL (
            SELECT DISTINCT ON (function_id) function_id, function_name, NULL, NULL, NULL, NULL,
                attempt, started_at_epoch_ms, due_at_epoch_ms
            FROM dbos_step_attempts WHERE workflow_uuid = id
            ORDER BY function_id DESC, attempt DESC
        )
        OFFSET 0
    ) h
    """,
)


def read(db: Db, ids: list[str]) -> defaultdict[str, History]:
    histories: defaultdict[str, History] = defaultdict(History)
    for row in db.run(_READ, ids=ids):
        if row[7] is None:
            histories[row[0]].steps[row[1]] = row[2], Outcome(*row[3:7])
        else:
            histories[row[0]].unfinished[row[1]] = Attempt(row[2], *row[7:])
    return histories


_STEPS = Statement(
    "steps",
    """
    SELECT function_id, function_name, output, error, serialization, child_workflow_id,
        started_at_epoch_ms, completed_at_epoch_ms
    FROM dbos_operation_outputs WHERE workflow_uuid = %(id)s::text
    ORDER BY function_id LIMIT %(limit)s::int OFFSET %(offset)s::int
    """,
)


def steps(db: Db, id: str, page: slice) -> list[list[Any]]:
    limit = None if page.stop is None else page.stop - page.start
    return [list(row) for row in db.run(_STEPS, id=id, limit=limit, offset=page.start)]
