"""The remaining calls, one after another, beside DBOS."""

from collections.abc import Iterator
from functools import partial

from .measures import calls, single
from .rows import Group, Row
from .table import versus

_QUEUED = "workflow_status WHERE status = 'ENQUEUED'"


def _rows() -> Iterator[Row]:
    for call, title, answer in (
        ("status", "`status()`", "SUCCESS"),
        ("result", "`result()` of an ended workflow", 3),
        ("event", "`get_event()`", 2),
        ("steps", "`steps()`", 3),
        ("list", "`list_workflows()`, 50 rows", 50),
    ):
        read = partial(calls.read, call=call, answer=answer)
        yield versus(f"call-{call}", title, 2, read, 600, 600)
    for call, title, on, counted, each in (
        ("start", "`start()`, each in a transaction", "queued", _QUEUED, 1),
        ("send", "`send()`", "queued", "notifications", 1),
        ("cancel", "`cancel()`", "queued", _QUEUED, -1),
        ("resume", "`resume()`", "cancelled", _QUEUED, 1),
        ("fork", "`fork()`", "ended", _QUEUED, 1),
        ("delete", "`delete()`", "ended", "workflow_status", -1),
    ):
        change = partial(calls.change, call=call, on=on, counted=counted, each=each)
        yield versus(f"call-{call}", title, 2, change, 600, 600)
    for name, title, workflow in (
        ("body-event", "`set_event()` in a body", "publish"),
        ("body-send", "`send()` in a body", "send_numbers"),
        ("body-child", "Calling a one-step child", "call_children"),
    ):
        yield versus(name, title, 2, partial(single.loop, workflow=workflow), 1_000, 500)


GROUP = Group("calls", ("Call", "dbos_django", "DBOS 3.9"), tuple(_rows()))
