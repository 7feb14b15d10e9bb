"""Restart points, and the options that fork and rewind share.

A *restart point* is the first step that a fork or a rewind runs again. The checkpoints before it
are reused. Callers give it as ``from_step``: a number, a step, a step's name or a ``Landmark``.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeAlias, TypedDict

from ... import arguments, errors
from ...arguments import Key, When
from ...causes import Bug
from ...db.statements import Database, Statement, each
from ...errors import InvalidArgument, WorkflowRedacted, WrongState
from ...serialization.classes import stored_in
from ...serialization.formats import REDACTED
from ...status import Reason, StepName
from ..lifecycle.targets import Target
from ..queues.limits import Queue, optional_queue_name
from ..steps import Step


@stored_in("dbos_django.calls.reruns")
class Landmark(Enum):
    """A restart point that is found in each workflow's own history."""

    #: The last step that failed or, if none did, the last step. For a workflow that a programming
    #: error has blocked, the step after its last checkpoint.
    LAST_FAILURE = "last failure"
    LAST_STEP = "last step"


LAST_FAILURE, LAST_STEP = Landmark.LAST_FAILURE, Landmark.LAST_STEP

#: A step's number, a step's name (its last use) or a landmark.
FromStep: TypeAlias = int | str | Landmark


class RerunOptions(TypedDict, total=False):
    """The keyword arguments that ``fork`` and ``rewind`` accept."""

    queue: Queue | str | None
    partition: Key | None
    version: str | None
    timeout: When | None
    #: Steps that run again get the idempotency keys that they had before.
    keep_keys: bool


@dataclass(frozen=True, kw_only=True)
class Changes:
    """The validated ``RerunOptions``. A field that is None keeps the source's value.

    The exception is a fork's timeout, which is not copied from its source.
    """

    queue: str | None = None
    partition: str | None = None
    version: str | None = None
    timeout_ms: int | None = None
    deadline: int | None = None
    keep_keys: bool = False


def checked_changes(
    queue: Queue | str | None = None,
    partition: Key | None = None,
    version: str | None = None,
    timeout: When | None = None,
    keep_keys: bool = False,
) -> Changes:
    timeout_ms, deadline = arguments.span_or_moment(timeout, "timeout")
    return Changes(
        queue=optional_queue_name(queue),
        partition=arguments.optional_name(partition, "partition key"),
        version=arguments.optional_name(version, "version"),
        timeout_ms=timeout_ms,
        deadline=deadline,
        keep_keys=bool(keep_keys),
    )


def checked_step(from_step: FromStep | Step[..., Any]) -> FromStep:
    if isinstance(from_step, Step):
        return from_step.definition.name
    if isinstance(from_step, str):
        return arguments.name(from_step, "step name")
    if isinstance(from_step, Landmark):
        return from_step
    return arguments.integer(from_step, "from_step", 1)


class Landmarks(NamedTuple):
    """The positions in one workflow's history from which its restart point is worked out."""

    id: str
    last: int | None
    last_failure: int | None
    #: The last step with the name that was asked for.
    last_named: int | None
    #: The first step that the workflow's compensations undo.
    first_compensated: int | None
    #: The first step whose checkpoint has been redacted, or 0 if the whole workflow has.
    first_redacted: int | None


def first_compensated_step(id: str) -> str:
    """Returns SQL for the first step that a workflow's compensations undo. ``id`` is SQL too.

    A compensation is registered before the step that it undoes, so this is the first step after
    the first ``compensate()``.
    """
    return f"""(
        SELECT min(function_id) FROM dbos_operation_outputs
        WHERE workflow_uuid = {id} AND function_name <> '{StepName.COMPENSATE}' AND function_id > (
            SELECT min(function_id) FROM dbos_operation_outputs
            WHERE workflow_uuid = {id} AND function_name = '{StepName.COMPENSATE}'
                AND superseded IS NOT TRUE
        )
    )"""


_LANDMARKS = Statement(
    "landmarks",
    f"""
    -- A bug that blocks a workflow leaves no checkpoint, so that failure comes after the last one.
    SELECT id, last, CASE WHEN (
        SELECT reason = '{Reason.BLOCKED}' AND cause ->> 'code' = '{Bug.code}'
            OR status = 'CANCELLED' AND error_type IS NOT NULL
        FROM dbos_workflow_status WHERE workflow_uuid = id
    ) THEN coalesce(last, 0) + 1 ELSE last_failure END, last_named,
    {first_compensated_step("id")},
    CASE WHEN (SELECT redacted_at FROM dbos_workflow_status WHERE workflow_uuid = id) IS NULL
        THEN first_redacted ELSE 0 END
    FROM {each("ids")} id, LATERAL (
        SELECT max(function_id) AS last,
            max(function_id) FILTER (WHERE error IS NOT NULL) AS last_failure,
            max(function_id) FILTER (WHERE function_name = %(name)s::text) AS last_named,
            min(function_id) FILTER (WHERE serialization = '{REDACTED}') AS first_redacted
        FROM dbos_operation_outputs WHERE workflow_uuid = id AND superseded IS NOT TRUE
    ) history
    """,
)


def read_landmarks(db: Database, ids: list[str], name: str | None) -> dict[str, Landmarks]:
    return {row[0]: Landmarks(*row) for row in db.run(_LANDMARKS, ids=ids, name=name)}


def resolve_steps(db: Database, sources: list[Target], from_step: FromStep) -> list[int]:
    """Returns the number of each workflow's first step to run again.

    It refuses to restart after a step that has been compensated or redacted.
    """
    name = from_step if isinstance(from_step, str) else None
    landmarks = read_landmarks(db, [source.id for source in sources], name)
    steps = []
    for source in sources:
        steps.append(step_for(landmarks[source.id], from_step))
        _check_reusable(source, landmarks[source.id], steps[-1])
    return steps


def step_for(marks: Landmarks, from_step: FromStep) -> int:
    if isinstance(from_step, Landmark):
        return (marks.last_failure if from_step is LAST_FAILURE else None) or marks.last or 1
    if isinstance(from_step, int):
        return from_step
    if marks.last_named is None:
        raise InvalidArgument(f"The workflow {marks.id!r} has no step named {from_step!r}.")
    return marks.last_named


def _check_reusable(source: Target, marks: Landmarks, step: int) -> None:
    def refusal(reused: int, problem: str) -> str:
        return (
            f"Running {source.id!r} again from step {step} would reuse step {reused}, which "
            f"{problem}. Restart from step {reused} or earlier."
        )

    if marks.first_redacted == 0:
        raise errors.redacted(source.id, "it cannot run again")
    if source.undo_id and marks.first_compensated is not None and marks.first_compensated < step:
        raise WrongState(refusal(marks.first_compensated, "its compensations have undone"))
    if marks.first_redacted is not None and marks.first_redacted < step:
        raise WorkflowRedacted(refusal(marks.first_redacted, "has been redacted"))


class RestartPoint(TypedDict):
    """One workflow's restart point, in the form that the SQL statements take."""

    source: str
    #: The workflow that runs again. For a rewind it is the source.
    id: str
    #: The first step that is not reused.
    step: int


#: SQL that turns the ``points`` parameter into rows. Statements name the result ``point``.
RESTART_POINTS = "json_to_recordset(%(points)s::json) AS r(source text, id text, step int)"
#: The condition that a row of an async workflow's journal is reused. A row at the restart point
#: itself tells how the body got there, unless the whole body runs again.
KEEPS_JOURNAL = "function_id <= point.step AND point.step > 1"
#: SQL for the new run key, from which steps' idempotency keys are derived.
RUN_KEY = "CASE WHEN %(keep_keys)s::bool THEN run_key ELSE gen_random_uuid() END"


def keeps_value(value: str) -> str:
    """Returns the condition that a fork copies this row of a stream, if its step is early enough.

    A step that had not finished runs again in the fork, and so writes its values again.
    """
    return f"""
        {value}.discarded IS NOT TRUE
        AND ({value}.draft IS NULL OR {value}.function_id = 0 OR EXISTS (
            SELECT FROM dbos_operation_outputs
            WHERE workflow_uuid = {value}.workflow_uuid AND function_id = {value}.function_id
            OFFSET 0
        ))
    """


def source_rows(table: str, key: str = "workflow_uuid", columns: str = "*") -> str:
    """Returns a FROM clause that pairs each restart point with its source's rows in a table."""
    # OFFSET 0 makes Postgres look each source up by index, whatever its statistics say.
    return f"point, LATERAL (SELECT {columns} FROM {table} WHERE {key} = point.source OFFSET 0) old"


def restart_points(sources: list[str], ids: list[str], steps: list[int]) -> list[RestartPoint]:
    return [
        {"source": source, "id": id, "step": step}
        for source, id, step in zip(sources, ids, steps, strict=True)
    ]
