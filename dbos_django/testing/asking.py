"""Lets ``dbos.ask`` run the asked workflow itself, in a test that has no worker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar

from ..db import clock
from ..db.django_connection import engine_connection, in_test_case
from ..db.statements import Database
from ..engine.scope import RunningStep, current
from ..features.handles import Handle
from ..inspection import rows
from .driving import Driver
from .host import InlineHost

_host: ContextVar[InlineHost | None] = ContextVar("dbos_test_host", default=None)


@contextmanager
def on_host(host: InlineHost) -> Iterator[None]:
    """Makes ``ask`` run workflows on this host, which may simulate a crash."""
    token = _host.set(host)
    try:
        yield
    finally:
        _host.reset(token)


def run_until(id: str, is_over: Callable[[Database], bool], timeout_ms: int | None) -> bool:
    """Runs workflows and skips time, until the wait for an answer is over or has timed out.

    It returns False, and does nothing, if a real worker may be in charge of the workflow.
    """
    if not _has_no_worker(id):
        return False
    # A step may be asking, and the workflows must not run as a part of that step.
    Context().run(_drive, _host.get(), id, is_over, timeout_ms)
    return True


def _has_no_worker(id: str) -> bool:
    if isinstance(step := current.get(), RunningStep):
        return isinstance(step.run.host, InlineHost)
    last_run_here = rows.all_workflows().filter(pk=id, executor_id=InlineHost.id)
    return in_test_case(engine_connection()) or last_run_here.exists()


def _drive(
    host: InlineHost | None, id: str, is_over: Callable[[Database], bool], timeout_ms: int | None
) -> None:
    driver = Driver(host)
    due = None if timeout_ms is None else clock.now(driver.db) + timeout_ms
    driver.drain()
    while not is_over(driver.db):
        if due is not None and (driver.next_due is None or driver.next_due >= due):
            clock.move_to(driver.db, due)
            return
        if driver.next_due is None:
            raise AssertionError(f"The request can never be answered.\n{id}: {Handle(id).why()}")
        clock.move_to(driver.db, driver.next_due)
        driver.drain()
