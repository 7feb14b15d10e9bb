"""Works out which of a schedule's ticks are due, and starts their workflows.

A tick is one of the times that the schedule's cron expression names, in epoch milliseconds.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any

from ... import arguments, context, serialization
from ..handles import Handle
from .declaring import workflow_of

if TYPE_CHECKING:
    from ...models import Schedule

# The most ticks of one schedule that one transaction fires. A longer catch-up takes several.
_BATCH = 100


def due_ticks(row: "Schedule", now: int, missed_before: int) -> tuple[list[int], int | None]:
    """Returns the ticks to fire now, and the next tick after them.

    Ticks before ``missed_before`` were missed, and ``catch_up`` decides which of those fire.
    """
    assert row.next_tick_at is not None
    cron, first = row.ticks, row.next_tick_at
    since = first if row.catch_up == "all" else max(first, missed_before)
    ticks = list(islice(takewhile(lambda tick: tick <= now, cron.after(since - 1)), _BATCH))
    if not ticks and row.catch_up == "latest":
        ticks = [cron.latest(first, now)]
    return ticks, cron.next(ticks[-1] if ticks else now)


def id_prefix(name: str, *, triggered: bool = False) -> str:
    """Returns how the ids of a schedule's workflows begin: all of them, or the triggered ones."""
    return f"sched-{name}-{'trigger-' * triggered}"


def tick_id(name: str, tick: int) -> str:
    """Returns a tick's workflow id. It is always the same, so no tick can fire twice."""
    return f"{id_prefix(name)}{arguments.from_epoch_ms(tick):%Y-%m-%dT%H:%M:%SZ}"


def start(row: "Schedule", ticks: Iterable[tuple[str, int]], *, alone: bool) -> list[Handle[Any]]:
    """Starts a workflow for each pair of an id and a time, in the open transaction.

    With ``alone``, they share a deduplication key. While one is live, the other starts return its
    handle and create nothing.
    """
    workflow = workflow_of(row).with_options(
        schedule=row.name, dedup_key=f"schedule:{row.name}" if alone else None
    )
    args, kwargs = arguments_of(row.inputs, row.serialization)
    cron = row.ticks
    with context.restored(row.context) if row.context else nullcontext():
        return [
            workflow.with_options(id=id).start(cron.local(tick), *args, **kwargs)
            for id, tick in ticks
        ]


def arguments_of(inputs: str | None, format: str | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Decodes a schedule's stored arguments."""
    if inputs is None:
        return (), {}
    args, kwargs = serialization.load_arguments(inputs, format)
    return tuple(args), kwargs
