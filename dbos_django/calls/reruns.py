"""Running a workflow again from one of its steps: ``fork`` and ``rewind``."""

import os
from collections.abc import Sequence
from enum import Enum
from typing import Any, TypeAlias, TypedDict, Unpack

from django.db import IntegrityError

from .. import arguments
from ..arguments import Id, Key, When
from ..errors import InvalidArgument, WorkflowExists, WrongState
from ..execution.call import Call, awaitable, blocking
from ..status import StepName
from ..store import endings, lifecycle, reruns
from ..store.db import Db
from ..store.lifecycle import Target
from ..store.planning import FEW, by_index
from ..store.reruns import Changes, Cut
from .handles import Handle
from .limits import Queue, optional_queue_name
from .management import cancel_live
from .steps import Step
from .targets import Ids, Targets, check_moves, id_list, perform_for_handles
from .wording import counted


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


def _changes(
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


def cut_points(db: Db, sources: list[Target], from_step: FromStep) -> list[int]:
    """For each workflow, the first step to run again. Refuses to reuse one that was undone."""
    name = from_step if isinstance(from_step, str) else None
    landmarks = reruns.landmarks(db, [source.id for source in sources], name)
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


def repeated_work(db: Db, ids: list[str], points: list[int]) -> tuple[int, str]:
    """How much finished work a rewind to these steps would repeat, and a warning that says so."""
    steps, children, succeeded = reruns.repeated(db, _cuts(ids, ids, points))
    parts = [f"runs {counted(steps, 'step')} that succeeded again"] * bool(steps)
    if children:
        started = counted(children, "child workflow")
        done = f", of which {succeeded:,} had succeeded" * bool(succeeded)
        parts.append(f"starts {started} anew from step 1{done}")
    warning = (
        f"This rewind repeats finished work: it {', and '.join(parts)}. To run only what failed, "
        "use retry."
    )
    return steps + children, warning if parts else ""


async def _fork_many(
    call: Call,
    ids: Ids,
    from_step: FromStep | Step[..., Any] = 1,
    new_ids: Sequence[Key] | None = None,
    **options: Unpack[RerunOptions],
) -> list[Handle[Any]]:
    """``fork``, for all of them or for none. ``from_step`` is resolved for each."""
    targets, changes = Targets(call, "fork", ids), _changes(**options)
    from_step = checked_step(from_step)
    chosen = None if new_ids is None else id_list(new_ids, "new_ids takes a list of ids")
    creator = os.urandom(8).hex()
    # Kept between tries, so that a try after a lost answer finds the forks that it made.
    made: list[str] = []

    def work(db: Db) -> list[str]:
        # Waits for the commit of an earlier try, which may still be under way.
        reruns.reserve(db, creator)
        if made and creator in reruns.creators(db, made[:1]).values():
            return made
        ids = targets.ids()
        with by_index(db, len(ids) > FEW):
            # The strongest lock waits for open sends too, so that their messages are copied.
            sources = targets.lock_all(db, ids, "update")
            if chosen is not None:
                _check_free(db, chosen, len(ids))
            check_moves(db, sources, changes.queue, changes.partition)
            points = cut_points(db, sources, from_step)
            made[:] = chosen or [arguments.new_id() for _ in ids]
            try:
                reruns.fork(db, _cuts(ids, made, points), changes, creator)
            except IntegrityError as error:
                if chosen is None:
                    raise
                raise WorkflowExists(
                    "Another call has just taken the id chosen for a fork. Choose another."
                ) from error
        return made

    return await perform_for_handles(call, StepName.FORK, work, repeatable=True)


def _cuts(sources: list[str], ids: list[str], points: list[int]) -> list[Cut]:
    return [
        {"source": source, "id": id, "step": point}
        for source, id, point in zip(sources, ids, points, strict=True)
    ]


def _check_free(db: Db, ids: list[str], count: int) -> None:
    if len(ids) != count or len(set(ids)) != count:
        raise InvalidArgument(f"new_ids must hold {count:,} different ids, one for each fork.")
    if taken := reruns.creators(db, ids):
        raise WorkflowExists(f"The id {min(taken)!r} is taken. Choose another for the fork.")


async def _fork(
    call: Call,
    id: Id,
    from_step: FromStep | Step[..., Any] = 1,
    new_id: Key | None = None,
    **options: Unpack[RerunOptions],
) -> Handle[Any]:
    """Starts a copy of a workflow that reuses its steps before ``from_step``."""
    new_ids = None if new_id is None else [new_id]
    return (await _fork_many(call, [id], from_step, new_ids, **options))[0]


async def _rewind_many(
    call: Call, ids: Ids, from_step: FromStep | Step[..., Any] = 1, **options: Unpack[RerunOptions]
) -> list[Handle[Any]]:
    """``rewind``, for all of them or for none. ``from_step`` is resolved for each."""
    targets, changes = Targets(call, "rewind", ids), _changes(**options)
    from_step = checked_step(from_step)

    def work(db: Db) -> list[str]:
        ids = targets.ids()
        with by_index(db):
            found = targets.lock_all(db, ids)
            _check_at_rest(db, found)
            check_moves(db, found, changes.queue, changes.partition)
            cuts = _cuts(ids, ids, cut_points(db, found, from_step))
            if children := reruns.children_from_cut(db, cuts):
                cancel_live(db, targets.lock_to_cancel(db, children, children=True), True)
            lifecycle.requeue(db, found, changes.queue, changes.partition)
            reruns.rewind(db, cuts, changes)
        return ids

    return await perform_for_handles(call, StepName.REWIND, work)


def _check_at_rest(db: Db, targets: list[Target]) -> None:
    for target in targets:
        if target.live:
            raise WrongState(
                f"The workflow {target.id!r} is {target.status}, and only one that has ended can "
                "be rewound. Cancel it first, or fork it."
            )
    for undo in endings.standings(db, [target.undo_id for target in targets if target.undo_id]):
        if undo.live:
            raise WrongState(f"The compensations in {undo.id!r} are still running. Wait for them.")


async def _rewind(
    call: Call, id: Id, from_step: FromStep | Step[..., Any] = 1, **options: Unpack[RerunOptions]
) -> Handle[Any]:
    """Runs a workflow that has ended again from ``from_step``, under the same id."""
    return (await _rewind_many(call, [id], from_step, **options))[0]


fork, afork = blocking(_fork), awaitable(_fork)
fork_many, afork_many = blocking(_fork_many), awaitable(_fork_many)
rewind, arewind = blocking(_rewind), awaitable(_rewind)
rewind_many, arewind_many = blocking(_rewind_many), awaitable(_rewind_many)
