"""Replays a history against the current code to see whether they match. It changes nothing."""

from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context
from typing import Any, TypeVar

from ..db.ownership import BatchWriter, Write
from . import definitions, guards
from .claim import Claim
from .durable_call import drive
from .event_loop import WorkflowLoop
from .histories import History
from .host import RunHost
from .run import WorkflowRun
from .run_results import RunResult
from .runner import execute

T = TypeVar("T")


class _DryHost(RunHost):
    """The host of a dry run.

    A call with no checkpoint suspends the run, so nothing should ever be saved or executed.
    """

    dry = True
    in_test_transaction = True

    def save(self, writer: BatchWriter, row: Write) -> bool:
        raise AssertionError("A dry run wrote.")

    async def asave(self, writer: BatchWriter, row: Write) -> bool:
        return self.save(writer, row)

    def in_thread(self, fn: Callable[[], T]) -> Future[T]:
        raise AssertionError("A dry run began a step.")

    def on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        raise AssertionError("A dry run began a step.")

    def report(self, report: Callable[[], None]) -> None:
        pass


def replay(
    id: str, name: str, inputs: str | None, format: str | None, history: History
) -> RunResult:
    """Returns how a run would end if it had this history and could do nothing new.

    ``name`` must be a registered workflow. The replay removes the checkpoints from ``history``.
    """
    guards.install_in_caller()
    claim = Claim(id, name, inputs, format, run_key="replay", number=2)
    run = WorkflowRun(_DryHost(), claim, definitions.workflows[name], history)
    if not run.definition.is_async:
        return Context().run(drive, execute(run))
    # Use a new thread, because the caller's may already be running an event loop.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(Context().run, WorkflowLoop.run, execute(run)).result()
