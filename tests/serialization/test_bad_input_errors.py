"""Whatever a step or a body raises fails its own workflow, and nothing else."""

import asyncio
import sys

import pytest

import dbos_django as dbos
from tests.support.bad_values import (
    BOMBS,
    KEPT,
    REFUSED,
    awaiting,
    capped_worker,
    make,
    nested,
)
from tests.support.common import mark, marks, result, wait_until


@pytest.fixture
def worker(start_worker):
    yield from capped_worker(start_worker)


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError("no text")

    __repr__ = __str__


def long_chain():
    error = None
    for number in range(10_000):
        cause, error = error, ValueError(number)
        error.__cause__ = cause
    return error


def own_cause():
    error = ValueError("again")
    error.__cause__ = error
    return error


def holding(kind):
    error = ValueError(make(kind))
    error.held = error.args[0]
    return error


def linked(link):
    error = ValueError("harmless")
    setattr(error, link, holding("doubling list"))
    return error


ERRORS = {
    "nul": lambda: ValueError("a\0b"),
    "surrogate": lambda: ValueError("a\ud800b"),
    "unprintable": UnprintableError,
    "long chain": long_chain,
    "own cause": own_cause,
    "deep group": lambda: nested(2000, lambda e: ExceptionGroup("g", [e or ValueError()])),
    **{f"holding {k}": lambda k=k: holding(k) for k in [*KEPT, *REFUSED]},
}
EXPLOSIVE_ERRORS = {
    **{f"holding {kind}": lambda kind=kind: holding(kind) for kind in BOMBS},
    "explosive cause": lambda: linked("__cause__"),
    "explosive context": lambda: linked("__context__"),
}


def error_of(kind):
    return (ERRORS | EXPLOSIVE_ERRORS)[kind]()


def throw(kind):
    mark(kind)
    raise error_of(kind)


@dbos.workflow
def throwing(kind, where):
    if where == "step":
        dbos.step(throw, retries=1, retry_delay=0)(kind)
    dbos.step(mark)(kind)
    raise error_of(kind)


@pytest.mark.parametrize("errors", [ERRORS, EXPLOSIVE_ERRORS], ids=["awkward", "explosive"])
@pytest.mark.parametrize("where", ["step", "body"])
def test_any_exception_fails_its_workflow_with_its_own_type(worker, where, errors):
    for kind in errors:
        waiter = awaiting.start((handle := throwing.start(kind, where)).id)
        expected = {"unprintable": UnprintableError, "deep group": Exception}.get(kind, ValueError)
        with pytest.raises(expected) as caught:
            result(waiter)
        assert not isinstance(caught.value, dbos.WorkflowError), kind
        assert len(marks(kind)) == (2 if where == "step" else 1)
        assert handle.status() == "ERROR"
        if kind in ("nul", "surrogate"):
            assert caught.value.args == errors[kind]().args
        # Its log line has been written too, so that did not run away either.
        wait_until(lambda handle=handle: f"{handle.id!r} failed" in worker.log, kind)


EXITS = {
    "SystemExit": lambda: sys.exit(3),
    "KeyboardInterrupt": lambda: (_ for _ in ()).throw(KeyboardInterrupt),
    "GeneratorExit": lambda: (_ for _ in ()).throw(GeneratorExit),
    "CancelledError": lambda: (_ for _ in ()).throw(asyncio.CancelledError),
}


def leave(how):
    mark(how)
    EXITS[how]()


async def leave_async(how):
    await asyncio.to_thread(mark, how)
    EXITS[how]()


LEAVING = {
    "step": dbos.step(leave, name="leave", retries=2),
    "async step": dbos.step(leave_async, name="leave_async", retries=2),
    "transaction": dbos.transaction(leave, name="leave_transaction", retries=2),
}


@dbos.workflow
def exiting(where, how):
    LEAVING[where](how) if where in LEAVING else EXITS[how]()


@dbos.workflow
async def exiting_async(where, how):
    await asyncio.gather(LEAVING[where](how)) if where in LEAVING else EXITS[how]()


@pytest.mark.parametrize("workflow", [exiting, exiting_async])
def test_an_exit_fails_its_workflow_and_not_the_worker(worker, workflow):
    for how in EXITS:
        for where in [*LEAVING, "body"]:
            with pytest.raises(dbos.RemoteError, match=how):
                result(awaiting.start(workflow.start(where, how).id))
        assert len(marks(how)) == 2  # The transaction's mark was rolled back.
