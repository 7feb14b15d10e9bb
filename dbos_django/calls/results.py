"""Waiting for other workflows to end."""

from collections.abc import Iterable
from typing import Any

from .. import causes
from ..arguments import When
from ..errors import InvalidArgument, SelfTarget
from ..execution import helper
from ..execution.call import Call
from ..execution.fingerprints import fingerprint
from ..execution.results import Need
from ..execution.watching import Watch
from ..status import StepName
from ..store import endings, queues
from ..store.db import Db
from ..store.endings import Standing
from ..store.outcomes import Outcome, Outcomes


def check_awaitable(db: Db, call: Call, live: Iterable[Standing]) -> None:
    """Refuses a wait that could never end."""
    if (waiter := call.caller) is None:
        return
    partitioned = []
    for standing in live:
        if standing.id == waiter.id:
            raise SelfTarget(f"The workflow {waiter.id!r} cannot wait for its own result.")
        if standing.partition is not None:
            partitioned.append(standing.id)
    if partitioned and (held := queues.held_against(db, waiter.id, partitioned)):
        id, holder, queue, partition = held
        raise InvalidArgument(
            f"Waiting for {id!r} could deadlock: it needs the partition {partition!r} of the queue "
            f"{queue!r}, which {holder!r} holds while it waits. Start it on another queue or "
            "partition, or do not wait for it."
        )


class Results(Watch):
    """Each result is a step of its own. They are recorded together, once the wait is over."""

    name = StepName.RESULT

    def __init__(
        self, call: Call, ids: list[str], *, fail_fast: bool, wait_for_start: bool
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

    def probe(self, db: Db) -> Outcomes:
        standings = endings.standings(db, list(self._pending.values()))
        live: dict[int, Standing] = {}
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

    def need(self) -> Need:
        ids = list(dict.fromkeys(self._pending.values()))
        if self._unborn:
            cause = causes.Start(ids[0])
            if (run := self._call.run) is None:
                return Need(cause=cause, waits=[{"kind": "start", "target": ids[0]}])
            # There is no row yet whose change could wake us, so look again, less and less often.
            pause = min(max((run.now() - self.began) // 10, 500), 60_000)
            return Need(cause=cause, wake_at=run.now() + pause)
        batch, fail_fast = self._call.id, self._fail_fast
        return Need(
            cause=causes.Results(ids[0], len(ids)),
            waits=[
                {"kind": "result", "target": id, "batch": batch, "fail_fast": fail_fast}
                for id in ids
            ],
        )

    def timed_out(self) -> Outcomes:
        return {min(self._pending): super().timed_out()[0]}


async def results_of(
    call: Call,
    ids: list[str],
    timeout: When | None = None,
    *,
    return_exceptions: bool = False,
    wait_for_start: bool = False,
) -> list[Any]:
    if call.run is not None:
        call.fingerprints = [fingerprint(id) for id in ids]
    results = Results(call, ids, fail_fast=not return_exceptions, wait_for_start=wait_for_start)
    known = await helper.wait(call, results, timeout)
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
    call: Call, id: str, timeout: When | None = None, *, wait_for_start: bool = False
) -> Any:
    return (await results_of(call, [id], timeout, wait_for_start=wait_for_start))[0]
