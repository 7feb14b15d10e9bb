"""The call ``dbos.map``, which starts the items and collects their results.

The whole map has one checkpoint. It is a JSON list with an entry for each item, which holds that
item's result or error as the item has stored it. So a replay never depends on the children.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar, overload

import orjson
from asgiref.sync import markcoroutinefunction

from ... import arguments, causes
from ...db.planner import FEW, force_indexes
from ...db.statements import Database, Statement, as_json
from ...engine import operations
from ...engine.durable_call import DurableCall, Work, drive
from ...engine.outcomes import Outcome, Outcomes
from ...engine.run_results import WaitCondition
from ...engine.run_transactions import look_up
from ...engine.waiting import Wait
from ...errors import InvalidArgument, LimitExceeded
from ...serialization import PORTABLE
from ...status import Reason, StepName
from .. import call_children, results
from ..jobs import Startable, as_workflow
from ..start.starter import Starter
from ..workflows import Workflow
from . import pacing
from .pacing import item_id

T = TypeVar("T")
R = TypeVar("R")
AsyncStep: TypeAlias = Startable[[T], Work[R]]
Mappable: TypeAlias = Startable[[T], R] | Workflow[[T], R]
#: With these, an exception takes the place of a failed item's result.
Tolerant: TypeAlias = Literal["return", "hold"]

#: The limit on the stored size of all the results together, which Postgres keeps in one value.
MAX_RESULTS_BYTES = 256 * 2**20
_RESULTS_PER_READ = 1000


def _map(
    what: str, fn: object, items: Iterable[Any], concurrency: int | None, on_error: str
) -> Work[list[Any]]:
    if (workflow := as_workflow(fn)) is None:
        raise InvalidArgument(f"{what}() takes a @step or @workflow function, not {fn!r}.")
    if unfit := call_children.options_for_one_start(workflow.options):
        raise InvalidArgument(f"{what}() cannot give the option {unfit[0]} to its items.")
    if concurrency is not None:
        arguments.integer(concurrency, "concurrency", 1)
    arguments.choice(on_error, "on_error", "raise", "return", "hold")
    if not isinstance(items, Iterable):
        raise InvalidArgument(f"{what}() takes a list of items, not {arguments.shown(items)}.")
    # A generator may call steps. It is consumed before this call takes its own step id.
    items = items if isinstance(items, range) else list(items)
    call = DurableCall(what, is_async=what == "amap", arguments=((workflow.name, items), {}))
    return call.result(_Map(call, workflow, items, concurrency, on_error).run())


_CREATE = Statement(
    "create_map",
    """
    INSERT INTO dbos_maps (id, workflow_uuid, name, total, concurrency, on_error, deadline)
    VALUES (
        %(id)s::text, %(parent)s::text, %(name)s::text, %(total)s::int, %(concurrency)s::int,
        %(on_error)s::text, %(deadline)s::bigint
    )
    ON CONFLICT DO NOTHING
    """,
)


class _Map(Wait):
    """This is one call of ``map``, and its wait for the items."""

    name = StepName.MAP

    def __init__(
        self,
        call: DurableCall,
        workflow: Workflow[..., Any],
        items: list[Any] | range,
        concurrency: int | None,
        on_error: str,
    ) -> None:
        self._call, self._workflow, self._items = call, workflow, items
        self._concurrency, self._on_error = concurrency, on_error
        self.ids = [call.body.id]
        earlier = call_children.begun(call, self.name)
        self._id = (earlier.call_id if earlier else None) or ""

    async def run(self) -> list[Any]:
        call, name = self._call, self.name
        outcomes = await call.replay(name)
        if not outcomes and not self._id:
            self._id = call_children.new_call_id(call, "map-")
            outcomes = await call_children.begin(call, name, self._id, self._create)
        if not outcomes:
            with call_children.withdrawn_if_cancelled(call, self._id, pacing.NOT_BEGUN):
                outcomes = await operations.wait(call, self, None)
        if (outcome := outcomes[0]).error is not None:
            raise call.exception(name, outcome, awaited=await self._failed_items())
        entries = orjson.loads(outcome.output or "[]")
        self._check_count(len(entries))
        return [call.decode(_outcome_of(entry)) for entry in entries]

    def _create(self, db: Database) -> None:
        run, workflow = self._call.body, self._workflow
        db.run(
            _CREATE,
            id=self._id,
            parent=run.id,
            name=workflow.name,
            total=len(self._items),
            concurrency=self._concurrency,
            on_error=self._on_error,
            deadline=run.claim.deadline,
        )
        Starter(self._call, workflow.name, workflow.definition, workflow.options).create_for_call(
            db,
            self._id,
            ((item_id(self._id, i), (item,), {}) for i, item in enumerate(self._items)),
            reason=None if self._concurrency is None else Reason.AWAITING_TURN,
        )
        # The items share one partition, unless each needs the lock of its own instance.
        is_exclusive = workflow.definition is not None and workflow.definition.exclusive
        count = len(self._items) if is_exclusive else min(len(self._items), 1)
        items = _results_in_order(db, self._id, count)
        results.check_awaitable(db, self._call, items, is_watched=True)

    def _check_count(self, recorded: int) -> None:
        """Ends the run if a deploy has changed the items, whose results would then be others'."""
        if recorded != (now := len(self._items)):
            run, words = self._call.body, "a map of {:,} items".format
            raise run.halt(run.divergence(self._call.id, words(recorded), words(now)))

    async def _failed_items(self) -> list[str]:
        """Returns the items that a retry of this workflow must retry. A fork has none."""
        if not self._id or self._call.body.host.dry:
            return []
        return await look_up(self._call, partial(pacing.failed_items, id=self._id))

    def probe(self, db: Database) -> Outcomes:
        row = pacing.lock(db, self._id)
        self._check_count(row.total)
        self._requeue_withdrawn(db, row)
        if not pacing.advance(db, row).is_over:
            return {}
        with force_indexes(db, row.total > FEW):
            outcome = _collect(db, row)
        return {} if outcome is None else {0: outcome}

    def _requeue_withdrawn(self, db: Database, row: pacing.MapRow) -> None:
        """After a resume or a retry, continues with the items that were stopped."""
        if row.deadline is not None:
            call_children.requeue(db, row.id, Reason.DEADLINE, row.deadline)
        if row.on_error != "raise" or not pacing.failed_items(db, row.id):
            call_children.requeue(db, row.id, Reason.WITHDRAWN)

    def condition(self) -> WaitCondition:
        cause = causes.MapItems(self._workflow.name, len(self._items), self._on_error == "hold")
        return WaitCondition(
            cause=cause, waits=[{"kind": "map", "target": self.ids[0], "key": self._id}]
        )


def _collect(db: Database, row: pacing.MapRow) -> Outcome | None:
    """Returns the checkpoint of a map that is over, or None if an item has just been retried."""
    entries: list[object] = []
    size, withdrawn = 0, None
    for item in _results_in_order(db, row.id, row.total):
        if item.live:
            return None
        output, error, format, _ = item.outcome()
        if error is not None and row.on_error == "raise":
            if item.reason != Reason.WITHDRAWN:
                return Outcome(None, error, format)
            withdrawn = withdrawn or Outcome(None, error, format)
            continue
        entries.append(output if error is None and format == PORTABLE else [output, error, format])
        if (size := size + len(output or error or "")) > MAX_RESULTS_BYTES:
            raise LimitExceeded(
                f"The results of a map may take {MAX_RESULTS_BYTES // 2**20} MiB together. Have "
                "the items save their work, and return keys or paths."
            )
    return withdrawn or Outcome(as_json(entries), None, PORTABLE)


def _results_in_order(db: Database, map_id: str, count: int) -> Iterator[results.WorkflowResult]:
    for start in range(0, count, _RESULTS_PER_READ):
        indexes = range(start, min(start + _RESULTS_PER_READ, count))
        yield from results.read_results(db, [item_id(map_id, index) for index in indexes])


def _outcome_of(entry: list[Any] | str | None) -> Outcome:
    return Outcome(*entry) if isinstance(entry, list) else Outcome(entry, None, PORTABLE)


@overload
def map(
    fn: AsyncStep[T, R],
    items: Iterable[T],
    concurrency: int | None = ...,
    on_error: Literal["raise"] = ...,
) -> list[R]: ...
@overload
def map(
    fn: Mappable[T, R],
    items: Iterable[T],
    concurrency: int | None = ...,
    on_error: Literal["raise"] = ...,
) -> list[R]: ...
@overload
def map(
    fn: AsyncStep[T, R], items: Iterable[T], concurrency: int | None = ..., *, on_error: Tolerant
) -> list[R | Exception]: ...
@overload
def map(
    fn: Mappable[T, R], items: Iterable[T], concurrency: int | None = ..., *, on_error: Tolerant
) -> list[R | Exception]: ...
def map(
    fn: object, items: Iterable[Any], concurrency: int | None = None, on_error: str = "raise"
) -> list[Any]:
    """Runs a step or a workflow for each item, and returns the results in order.

    At most ``concurrency`` items are in progress at once. If one fails, ``on_error`` decides:

    - ``"raise"`` begins no further item, waits for those in progress, and raises the error.
    - ``"return"`` puts the exception in the list.
    - ``"hold"`` finishes the rest, and waits until an operator has retried or cancelled the item.
    """
    return drive(_map("map", fn, items, concurrency, on_error))


@overload
def amap(
    fn: AsyncStep[T, R],
    items: Iterable[T],
    concurrency: int | None = ...,
    on_error: Literal["raise"] = ...,
) -> Work[list[R]]: ...
@overload
def amap(
    fn: Mappable[T, R],
    items: Iterable[T],
    concurrency: int | None = ...,
    on_error: Literal["raise"] = ...,
) -> Work[list[R]]: ...
@overload
def amap(
    fn: AsyncStep[T, R], items: Iterable[T], concurrency: int | None = ..., *, on_error: Tolerant
) -> Work[list[R | Exception]]: ...
@overload
def amap(
    fn: Mappable[T, R], items: Iterable[T], concurrency: int | None = ..., *, on_error: Tolerant
) -> Work[list[R | Exception]]: ...
@markcoroutinefunction
def amap(
    fn: object, items: Iterable[Any], concurrency: int | None = None, on_error: str = "raise"
) -> Work[list[Any]]:
    return _map("amap", fn, items, concurrency, on_error)
