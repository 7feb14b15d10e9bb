"""Waiting for other workflows to end."""

from collections.abc import Iterable
from typing import Any

from ..arguments import When
from ..errors import InvalidArgument, SelfTarget
from ..execution.call import Call
from ..execution.fingerprints import fingerprint
from ..execution.helper import Outcomes
from ..execution.stops import Need
from ..execution.watching import Watch, watch
from ..status import StepName
from ..store import endings, queues
from ..store.db import Db
from ..store.endings import Standing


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
        self, call: Call, wanted: dict[int, str], *, fail_fast: bool, wait_for_start: bool
    ) -> None:
        self.ids = list(wanted.values())
        self._call, self._fail_fast, self._wait_for_start = call, fail_fast, wait_for_start
        self._pending = wanted
        self._found: Outcomes = {}
        self._unborn = False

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
            detail = f"the workflow {ids[0]!r} to be started"
            if (run := self._call.run) is None:
                return Need(detail=detail, waits=[{"kind": "start", "target": ids[0]}])
            # There is no row yet whose change could wake us, so look again, less and less often.
            pause = min(max((run.now() - self.began) // 10, 500), 60_000)
            return Need(detail=detail, wake_at=run.now() + pause)
        batch, fail_fast = self._call.id, self._fail_fast
        return Need(
            detail=f"the result of {ids[0]!r}" if len(ids) == 1 else f"{len(ids):,} workflows",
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
    known: Outcomes = {}

    def raise_first_failure() -> None:
        for index in sorted(known):
            outcome = known[index]
            # An error with no workflow to it is the wait's own, such as its timeout.
            if outcome.error is not None and not (return_exceptions and outcome.child):
                raise call.exception(StepName.RESULT, outcome, index, ids)

    if (run := call.run) is not None:
        call.fingerprints = [fingerprint(id) for id in ids]
        for index in range(len(ids) if run.frontier else 0):
            if outcome := call.recorded(StepName.RESULT, index):
                known[index] = outcome
        raise_first_failure()
    if wanted := {index: id for index, id in enumerate(ids) if index not in known}:
        watched = Results(
            call, wanted, fail_fast=not return_exceptions, wait_for_start=wait_for_start
        )
        known |= await watch(call, watched, timeout)
        raise_first_failure()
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
