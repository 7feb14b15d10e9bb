"""Running a workflow again from one of its steps: as a fork, or in place by a rewind."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeAlias, TypedDict

from ... import arguments
from ...arguments import Key, When
from ...causes import Bug
from ...db.statements import Database, Statement, each
from ...errors import InvalidArgument, WrongState
from ...serialization.classes import stored_in
from ...status import Reason, StepName
from ..lifecycle.targets import Target
from ..queues.limits import Queue, optional_queue_name
from ..steps import Step


class Landmarks(NamedTuple):
    """The steps of one history that a cut can be placed by."""

    id: str
    last: int | None
    last_failure: int | None
    last_named: int | None
    #: The first step that a compensation covers.
    first_covered: int | None


_LANDMARKS = Statement(
    "landmarks",
    f"""
    -- A programming error that blocks a workflow leaves no checkpoint, so it is after the last.
    SELECT id, last, CASE WHEN (
        SELECT reason = '{Reason.BLOCKED}' AND cause ->> 'code' = '{Bug.code}'
            OR status = 'CANCELLED' AND error_type IS NOT NULL
        FROM dbos_workflow_status WHERE workflow_uuid = id
    ) THEN coalesce(last, 0) + 1 ELSE last_failure END, last_named, (
        SELECT min(function_id) FROM dbos_operation_outputs
        WHERE workflow_uuid = id AND function_id > first_compensation
            AND function_name <> '{StepName.COMPENSATE}'
    )
    FROM {each("ids")} id, LATERAL (
        SELECT max(function_id) AS last,
            max(function_id) FILTER (WHERE error IS NOT NULL) AS last_failure,
            max(function_id) FILTER (WHERE function_name = %(name)s::text) AS last_named,
            min(function_id) FILTER (WHERE function_name = '{StepName.COMPENSATE}')
                AS first_compensation
        FROM dbos_operation_outputs WHERE workflow_uuid = id AND superseded IS NOT TRUE
    ) history
    """,
)


def read_landmarks(db: Database, ids: list[str], name: str | None) -> dict[str, Landmarks]:
    return {row[0]: Landmarks(*row) for row in db.run(_LANDMARKS, ids=ids, name=name)}


@dataclass(frozen=True, kw_only=True)
class Changes:
    """How the new run differs from the old. None keeps what it had."""

    queue: str | None = None
    partition: str | None = None
    version: str | None = None
    timeout_ms: int | None = None
    deadline: int | None = None
    keep_keys: bool = False


class Cut(TypedDict):
    source: str
    #: The workflow that runs again. For a rewind it is the source.
    id: str
    #: The first step that is not reused.
    step: int


CUTS = "json_to_recordset(%(cuts)s::json) AS r(source text, id text, step int)"
RUN_KEY = "CASE WHEN %(keep_keys)s::bool THEN run_key ELSE gen_random_uuid() END"


def of_source(table: str, key: str = "workflow_uuid", columns: str = "*") -> str:
    return f"cut, LATERAL (SELECT {columns} FROM {table} WHERE {key} = cut.source OFFSET 0) old"


@stored_in("dbos_django.calls.reruns")
class Landmark(Enum):
    #: The last step that failed or, if none did, the last step. For a workflow that a programming
    #: error has blocked, the step after its last checkpoint.
    LAST_FAILURE = "last failure"
    LAST_STEP = "last step"


LAST_FAILURE, LAST_STEP = Landmark.LAST_FAILURE, Landmark.LAST_STEP

#: A step's number, a step's name (its last use) or a landmark.
FromStep: TypeAlias = int | str | Landmark


class RerunOptions(TypedDict, total=False):
    queue: Queue | str | None
    partition: Key | None
    version: str | None
    timeout: When | None
    #: Steps that run again get the idempotency keys that they had before.
    keep_keys: bool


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


def cut_points(db: Database, sources: list[Target], from_step: FromStep) -> list[int]:
    """For each workflow, the first step to run again. Refuses to reuse one that was undone."""
    name = from_step if isinstance(from_step, str) else None
    landmarks = read_landmarks(db, [source.id for source in sources], name)
    points = []
    for source in sources:
        marks = landmarks[source.id]
        if isinstance(from_step, str):
            if marks.last_named is None:
                raise InvalidArgument(f"The workflow {source.id!r} has no step named {name!r}.")
            point = marks.last_named
        elif isinstance(from_step, Landmark):
            point = (marks.last_failure if from_step is LAST_FAILURE else None) or marks.last or 1
        else:
            point = from_step
        if source.undo_id and marks.first_covered is not None and marks.first_covered < point:
            raise WrongState(
                f"Running {source.id!r} again from step {point} would reuse step "
                f"{marks.first_covered}, which its compensations have undone. Go from step "
                f"{marks.first_covered} or earlier."
            )
        points.append(point)
    return points


def make_cuts(sources: list[str], ids: list[str], points: list[int]) -> list[Cut]:
    return [
        {"source": source, "id": id, "step": point}
        for source, id, point in zip(sources, ids, points, strict=True)
    ]
