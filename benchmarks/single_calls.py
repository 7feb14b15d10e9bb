"""The remaining calls, beside DBOS: in a row on one connection, and first on a new one."""

from collections.abc import Callable, Iterator
from functools import partial

from .contenders import DBOS, OURS
from .measures import calls, single
from .rows import Figures, Group, Row, Trial, at_least, sooner
from .table import versus

_QUEUED = "workflow_status WHERE status = 'ENQUEUED'"
_CALLS = 600
_ENDED = {engine: Trial(engine, calls.end_workflows, _CALLS) for engine in (OURS, DBOS)}


def _pair(call: str, title: str, measure: Callable[..., Figures], on: str) -> Iterator[Row]:
    ours, theirs = (
        Trial(engine, measure, _CALLS, after=_ENDED[engine] if on == "ended" else None)
        for engine in (OURS, DBOS)
    )
    yield Row(f"call-{call}", title, at_least(2), ours["rate"], theirs["rate"])
    first = "first milliseconds"
    yield Row(f"call-{call}", title, sooner(1), ours[first], theirs[first])


def _rows() -> Iterator[Row]:
    for call, title, answer in (
        ("status", "`status()`", "SUCCESS"),
        ("result", "`result()` of an ended workflow", 3),
        ("event", "`get_event()`", 2),
        ("steps", "`steps()`", 3),
        ("list", "`list_workflows()`, 50 rows", 50),
    ):
        read = partial(calls.read, call=call, answer=answer)
        yield from _pair(call, title, read, "ended")
    for call, title, on, counted, each in (
        ("start", "`start()`, each in a transaction", "queued", _QUEUED, 1),
        ("send", "`send()`", "queued", "notifications", 1),
        ("cancel", "`cancel()`", "queued", _QUEUED, -1),
        ("resume", "`resume()`", "cancelled", _QUEUED, 1),
        ("fork", "`fork()`", "ended", _QUEUED, 1),
        ("delete", "`delete()`", "ended", "workflow_status", -1),
    ):
        change = partial(calls.change, call=call, on=on, counted=counted, each=each)
        yield from _pair(call, title, change, on)
    for name, title, workflow in (
        ("body-event", "`set_event()` in a body", "publish"),
        ("body-send", "`send()` in a body", "send_numbers"),
    ):
        yield versus(name, title, 2, partial(single.loop, workflow=workflow), 1_000, 500)


_OPEN = ("dbos_django", "DBOS 3.9", "Ratio", "Goal", "Met")
_NEW = ("On a new connection", "DBOS on one")
GROUP = Group("calls", ("Call", *_OPEN, *_NEW), tuple(_rows()), layout="pairs")
