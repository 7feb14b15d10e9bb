"""Waiting for other workflows to end."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from .. import causes, errors
from ..arguments import When
from ..db.statements import Database, Statement, each
from ..engine import operations
from ..engine.durable_call import DurableCall
from ..engine.fingerprints import fingerprint
from ..engine.outcomes import Outcome, Outcomes
from ..engine.run_results import WaitCondition
from ..engine.waiting import Wait
from ..errors import InvalidArgument, SelfTarget, not_found
from ..status import LIVE, Reason, Status, StepName
from .queues import queue_rows


class WorkflowResult(NamedTuple):
    """Where a workflow stands, for somebody who wants its result."""

    id: str
    #: None if there is no such workflow.
    status: str | None
    reason: str | None
    ended_at: int | None
    partition: str | None
    output: str | None
    error: str | None
    format: str | None

    @property
    def live(self) -> bool:
        return self.status in LIVE

    def outcome(self) -> Outcome:
        id = self.id
        error: Exception
        if self.status == Status.SUCCESS:
            return Outcome(self.output, None, self.format, id)
        if self.status == Status.ERROR and self.error is not None:
            return Outcome(None, self.error, self.format, id)
        if self.status is None:
            error = not_found(id)
        elif self.status == Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED:
            error = errors.TooManyRecoveries(
                f"Workers kept dying while they ran the workflow {id!r}. Fix the cause, "
                "and retry it."
            )
        elif self.status != Status.CANCELLED:
            error = errors.RemoteError(f"The workflow {id!r} ended as {self.status}.")
        elif self.reason == Reason.DEADLINE:
            error = errors.DeadlineExceeded(f"The workflow {id!r} ran past its timeout.")
        else:
            error = errors.WorkflowCancelled(f"The workflow {id!r} was cancelled.")
        return Outcome.raising(error, child=id)


_READ_RESULTS = Statement(
    "standings",
    f"""
    SELECT id, found.* FROM {each("ids")} id LEFT JOIN LATERAL (
        SELECT w.status, w.reason, w.completed_at, w.queue_partition_key, o.output, o.error,
            coalesce(o.serialization, w.serialization)
        FROM dbos_workflow_status w
        LEFT JOIN dbos_workflow_output o ON o.workflow_uuid = id
        WHERE w.workflow_uuid = id LIMIT 1
    ) found ON true
    """,
)


def read_results(db: Database, ids: list[str]) -> list[WorkflowResult]:
    return [WorkflowResult(*row) for row in db.run(_READ_RESULTS, ids=ids)]


_STATUS = Statement(
    "status", "SELECT status FROM dbos_workflow_status WHERE workflow_uuid = %(id)s::text"
)


def read_status(db: Database, id: str) -> str:
    if not (rows := db.run(_STATUS, id=id)):
        raise not_found(id)
    return str(rows[0][0])


def check_awaitable(db: Database, call: DurableCall, live: Iterable[WorkflowResult]) -> None:
    """Refuses a wait that could never end."""
    if (waiter := call.caller) is None:
        return
    partitioned = []
    for standing in live:
        if standing.id == waiter.id:
            raise SelfTarget(f"The workflow {waiter.id!r} cannot wait for its own result.")
        if standing.partition is not None:
            partitioned.append(standing.id)
    if partitioned and (held := queue_rows.partition_held_by_waiter(db, waiter.id, partitioned)):
        id, holder, queue, partition = held
        raise InvalidArgument(
            f"Waiting for {id!r} could deadlock: it needs the partition {partition!r} of the queue "
            f"{queue!r}, which {holder!r} holds while it waits. Start it on another queue or "
            "partition, or do not wait for it."
        )


class Results(Wait):
    """Each result is a step of its own. They are recorded together, once the wait is over."""

    name = StepName.RESULT

    def __init__(
        self, call: DurableCall, ids: list[str], *, fail_fast: bool, wait_for_start: bool
    ) -> None:
        self.ids = ids
        self._call, self._fail_fast, self._wait_for_start = call, fail_fast, wait_for_start
        self._pending = dict(enumerate(ids))
        self._found: Outcomes = {}
        self._unborn = False

    def is_answered(self, recorded: Outcomes) -> bool:
        for index in recorded:
            del self._pending[index]
        return not self._pending or any(map(self.is_raised, recorded.values()))

    def is_raised(self, outcome: Outcome) -> bool:
        """An error that names no workflow is the wait's own, such as its timeout."""
        return outcome.error is not None and (self._fail_fast or not outcome.child)

    def probe(self, db: Database) -> Outcomes:
        standings = read_results(db, list(self._pending.values()))
        live: dict[int, WorkflowResult] = {}
        for index, standing in zip(self._pending, standings, strict=True):
            if standing.live or (standing.status is None and self._wait_for_start):
                live[index] = standing
                continue
            outcome = self._found[index] = standing.outcome()
            if outcome.error is not None and self._fail_fast:
                return {index: outcome}
        self._pending = {index: standing.id for index, standing in live.items()}
        self._unborn = any(standing.status is None for standing in live.values())
        # Once it exists, a workflow that goes missing has been deleted.
        self._wait_for_start &= self._unborn
        check_awaitable(db, self._call, live.values())
        return {} if live else self._found

    def condition(self) -> WaitCondition:
        ids = list(dict.fromkeys(self._pending.values()))
        if self._unborn:
            cause = causes.Start(ids[0])
            if (run := self._call.run) is None:
                return WaitCondition(cause=cause, waits=[{"kind": "start", "target": ids[0]}])
            # There is no row yet whose change could wake us, so look again, less and less often.
            pause = min(max((run.now() - self.began) // 10, 500), 60_000)
            return WaitCondition(cause=cause, wake_at=run.now() + pause)
        batch, fail_fast = self._call.id, self._fail_fast
        return WaitCondition(
            cause=causes.Results(ids[0], len(ids)),
            waits=[
                {"kind": "result", "target": id, "batch": batch, "fail_fast": fail_fast}
                for id in ids
            ],
        )

    def timed_out(self) -> Outcomes:
        return {min(self._pending): super().timed_out()[0]}


async def results_of(
    call: DurableCall,
    ids: list[str],
    timeout: When | None = None,
    *,
    return_exceptions: bool = False,
    wait_for_start: bool = False,
) -> list[Any]:
    if call.run is not None:
        call.fingerprints = [fingerprint(id) for id in ids]
    results = Results(call, ids, fail_fast=not return_exceptions, wait_for_start=wait_for_start)
    known = await operations.wait(call, results, timeout)
    for index in sorted(known):
        if results.is_raised(known[index]):
            raise call.exception(StepName.RESULT, known[index], index, ids)
    return [
        call.decode(known[index])
        if known[index].error is None
        else call.exception(StepName.RESULT, known[index], index)
        for index in range(len(ids))
    ]


async def result_of(
    call: DurableCall, id: str, timeout: When | None = None, *, wait_for_start: bool = False
) -> Any:
    return (await results_of(call, [id], timeout, wait_for_start=wait_for_start))[0]
