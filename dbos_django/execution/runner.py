"""Running a workflow's body, and deciding how the execution has ended."""

import threading
from contextlib import nullcontext
from functools import partial
from typing import Any

from .. import context, failures, serialization
from ..errors import SerializationError, UsageError
from ..store import parking
from . import escaping, report, stops
from .overlap import Overlap
from .run import Run
from .scope import current
from .stops import Stop


async def execute(run: Run) -> Stop:
    """Returns the write that ends the execution. It suspends only for an async workflow."""
    claim, host, is_async = run.claim, run.host, run.definition.is_async
    if run.on_trial:
        row = run.own({"trial": True})
        if not (
            await host.asave(parking.write_trials, row)
            if is_async
            else host.save(parking.write_trials, row)
        ):
            run.lose()
    if run.stop is not None:
        return run.stop
    try:
        args, kwargs = serialization.load_arguments(claim.inputs, claim.format)
    except SerializationError as unreadable_arguments:
        return stops.unreadable(run, "its arguments", unreadable_arguments)
    claim.inputs = None
    try:
        if claim.context:
            context.decode(claim.context)
    except SerializationError as unreadable_context:
        return stops.unreadable(run, "its context", unreadable_context)
    if claim.crashes:
        host.report(partial(report.recovered, claim))
    elif claim.number == 1:
        host.report(partial(report.started, claim))

    if (instead := run.definition.instead) is not None:
        return await instead(run, args, kwargs)

    run.thread = threading.get_ident()
    overlap = run.overlap = Overlap() if is_async else None
    result = error = None
    token = current.set(run)
    try:
        with context.restored(claim.context) if claim.context else nullcontext():
            run.in_body = True
            try:
                result = run.definition.fn(*args, **kwargs)
                if is_async:
                    result = await result
            finally:
                run.in_body = False
    except BaseException as raised:
        error = raised
    current.reset(token)
    if run.refusals:
        escaping.stand_down()
    if overlap is not None and (forgotten := await overlap.wind_down(run.wake_waits)):
        run.mistake = UsageError(
            f"{claim.name} called {forgotten.what} as step {forgotten.id} and never awaited it. "
            "In an async workflow every durable call needs an await, sync steps too."
        )
    stop = run.stop or ending(run, result, run.mistake if error is None else error)
    run.forget_failures()
    return stop


def ending(run: Run, result: Any, error: BaseException | None) -> Stop:
    if error is not None and failures.is_outage(error):
        return stops.after_outage(run, error)
    if unread := run.unread(raised=error):
        return unread
    if (deadline := run.claim.deadline) is not None and run.now() >= deadline:
        return stops.expired()
    if error is None:
        try:
            return stops.succeeded(serialization.round_trip(result)[0])
        except SerializationError as refusal:
            error = refusal
    return stops.raised(run, error)
