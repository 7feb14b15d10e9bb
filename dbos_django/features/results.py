"""Reads workflows' statuses and results, and waits for them: ``result()`` and ``gather()``."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from .. import causes, errors
from ..arguments import When
from ..db.functions import Function
from ..db.statements import Database, Statement, each
from ..engine import operations
from ..engine.durable_call import DurableCall
from ..engine.fingerprints import fingerprint
from ..engine.outcomes import Outcome, Outcomes
from ..engine.releases import WaitTarget
from ..engine.run_results import WaitCondition
from ..engine.waiting import Wait
from ..errors import InvalidArgument, SelfTarget, not_found
from ..status import EXCLUSIVE_QUEUE, LIVE, Reason, Status, StepName
from .queues import queue_rows
from .remote.addresses import RemoteId
from .remote.tables import Answer, Question
from .remote.watching import RemoteWatch


class WorkflowResult(NamedTuple):
    """A workflow's status and, once it has ended, its serialized result or error."""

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
        """Returns the value or the exception that ``result()`` gives for an ended workflow."""
        id = self.id
        error: Exception
        if self.status == Status.SUCCESS:
            value = Outcome(self.output, None, self.format, id)
            return value.unless_redacted(f"The workflow {id!r} succeeded, but its result")
        if self.status == Status.ERROR and self.error is not None:
            failure = Outcome(None, self.error, self.format, id)
            return failure.unless_redacted(f"The workflow {id!r} failed, and its error")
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


_READ_RESULTS = Function(
    "read_results",
    """TABLE (
        id text, status text, reason text, ended_at bigint, partition_key text,
        output text, error text, format text
    )""",
    f"""
    BEGIN
        RETURN QUERY SELECT given.id, found_row.* FROM {each("ids")} given(id) LEFT JOIN LATERAL (
            SELECT w.status, w.reason, w.completed_at, w.queue_partition_key, o.output, o.error,
                coalesce(o.serialization, w.serialization)
            FROM dbos_workflow_status w
            LEFT JOIN dbos_workflow_output o ON o.workflow_uuid = given.id
            WHERE w.workflow_uuid = given.id LIMIT 1
        ) found_row ON true;
    END
    """,
)


def read_results(db: Database, ids: list[str]) -> list[WorkflowResult]:
    """Returns one entry for each id, in the same order."""
    return [WorkflowResult(*row) for row in _READ_RESULTS.run(db, ids=ids)]


def remote_result(id: RemoteId, answer: Answer) -> WorkflowResult:
    """Returns what a DBOS application has said about one of its workflows, in our terms."""
    status, outcome = answer.status, Outcome()
    for stored in answer.items[:1]:
        if status == Status.SUCCESS:
            outcome = stored.as_value(f"the result of {id!r}")
        else:
            outcome = stored.as_error(f"the error of {id!r}")
        status = Status.SUCCESS if outcome.error is None else Status.ERROR
    reason = Reason.DEADLINE if answer.passed_deadline else None
    return WorkflowResult(id, status, reason, answer.ended_at, None, *outcome[:3])


class ResultReader:
    """A result reader serves a wait for workflows, of which any may be a DBOS application's.

    ``awaited`` returns the ids that the wait still needs.
    """

    def __init__(self, call: DurableCall, awaited: Callable[[], Iterable[str]]) -> None:
        def questions() -> list[Question]:
            return [Question(id, "result") for id in awaited() if type(id) is RemoteId]

        #: None if all of the workflows are ours.
        self.watch = RemoteWatch(call, questions) if questions() else None

    def read(self, db: Database, ids: list[str]) -> list[WorkflowResult]:
        if self.watch is None:
            return read_results(db, ids)
        ours = [id for id in ids if type(id) is not RemoteId]
        found = iter(read_results(db, ours) if ours else ())
        return [
            remote_result(id, self.watch.answers[Question(id, "result")])
            if type(id) is RemoteId
            else next(found)
            for id in ids
        ]

    def target(self, id: str, kind: Literal["result", "start"] = "result") -> WaitTarget:
        if self.watch is not None and type(id) is RemoteId:
            return self.watch.target(Question(id, kind))
        return {"kind": kind, "target": id}


_STATUS = Statement(
    "status", "SELECT status FROM dbos_workflow_status WHERE workflow_uuid = %(id)s::text"
)


def read_status(db: Database, id: str) -> str:
    if not (rows := db.run(_STATUS, id=id)):
        raise not_found(id)
    return str(rows[0][0])


def check_awaitable(
    db: Database, call: DurableCall, live: Iterable[WorkflowResult], *, is_watched: bool = False
) -> None:
    """Refuses a wait for the caller itself, or for a workflow that needs the caller's partition."""
    if (waiter := call.caller) is None:
        return
    partitioned = []
    for result in live:
        if result.id == waiter.id:
            raise SelfTarget(f"The workflow {waiter.id!r} cannot wait for its own result.")
        if result.partition is not None:
            partitioned.append(result.id)
    if not partitioned:
        return
    if held := queue_rows.partition_held_by_waiter(
        db, waiter.id, partitioned, is_watched=is_watched
    ):
        id, holder, queue, partition = held
        if queue == EXCLUSIVE_QUEUE:
            raise InvalidArgument(
                f"Waiting for {id!r} could deadlock: it needs the lock on {partition}, which "
                f"{holder!r} holds. Call it directly from that workflow's body, which lends it the "
                "lock, or start it and do not wait."
            )
        raise InvalidArgument(
            f"Waiting for {id!r} could deadlock: it needs the partition {partition!r} of the queue "
            f"{queue!r}, which {holder!r} holds while it waits. Start it on another queue or "
            "partition, or do not wait for it."
        )


class Results(Wait):
    """A wait for the results of one or more workflows.

    Each result has its own checkpoint, and they are saved together when the wait is over. With
    ``fail_fast``, the first failure ends the wait and is the only one saved.
    """

    name = StepName.RESULT

    def __init__(
        self, call: DurableCall, ids: list[str], *, fail_fast: bool, wait_for_start: bool
    ) -> None:
        self.ids = ids
        self._call, self._fail_fast, self._wait_for_start = call, fail_fast, wait_for_start
        self._pending = dict(enumerate(ids))
        self._found: Outcomes = {}
        self._awaits_start = False
        self._reader = ResultReader(call, self._pending.values)
        self.outside = self._reader.watch

    def is_answered(self, recorded: Outcomes) -> bool:
        for index in recorded:
            del self._pending[index]
        return not self._pending or any(map(self.is_raised, recorded.values()))

    def is_raised(self, outcome: Outcome) -> bool:
        """Whether the caller gets this outcome as a raised exception instead of as a list item.

        An error that names no workflow, such as a timeout, is the wait's own and is always raised.
        """
        return outcome.error is not None and (self._fail_fast or not outcome.child)

    def probe(self, db: Database) -> Outcomes:
        current = self._reader.read(db, list(self._pending.values()))
        live: dict[int, WorkflowResult] = {}
        for index, result in zip(self._pending, current, strict=True):
            if result.live or (result.status is None and self._wait_for_start):
                live[index] = result
                continue
            outcome = self._found[index] = result.outcome()
            if outcome.error is not None and self._fail_fast:
                return {index: outcome}
        for index in self._pending.keys() - live.keys():
            del self._pending[index]
        self._awaits_start = any(result.status is None for result in live.values())
        # Once it exists, a workflow that goes missing has been deleted. During an outage of a DBOS
        # application's database, nobody knows whether it does.
        if self.outside is None or not self.outside.is_down:
            self._wait_for_start &= self._awaits_start
        check_awaitable(db, self._call, live.values(), is_watched=self._call.run is not None)
        return {} if live else self._found

    def condition(self) -> WaitCondition:
        ids = list(dict.fromkeys(self._pending.values()))
        if self._awaits_start:
            cause = causes.Start(ids[0])
            if (run := self._call.run) is None or self.outside is not None:
                return WaitCondition(cause=cause, waits=[self._reader.target(ids[0], "start")])
            # No row exists yet whose change could wake the caller, so it polls, ever less often.
            pause = min(max((run.now() - self.began) // 10, 500), 60_000)
            return WaitCondition(cause=cause, wake_at=run.now() + pause)
        shared: WaitTarget = {"batch": self._call.id, "fail_fast": self._fail_fast}
        return WaitCondition(
            cause=causes.Results(ids[0], len(ids)),
            waits=[self._reader.target(id) | shared for id in ids],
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
    kind: Callable[..., Results] = Results,
) -> list[Any]:
    """Waits for the workflows to end, and returns their results in order."""
    if call.run is not None:
        call.fingerprints = [fingerprint(id) for id in ids]
    results = kind(call, ids, fail_fast=not return_exceptions, wait_for_start=wait_for_start)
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
