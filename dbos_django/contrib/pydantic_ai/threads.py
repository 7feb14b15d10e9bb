"""Decides where an agent's sync functions run, such as a tool that is a plain ``def``."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any

from asgiref.sync import sync_to_async

from ...engine.event_loop import LoopExecutor
from ...engine.scope import RunningStep, current


class _SyncFunctions(LoopExecutor):
    """In a step they run on the step's ORM thread, and in a body they are simply called.

    The ORM thread has the step's connection and ``CONTEXT``. A body's functions, such as those that
    build instructions, are repeated by every replay, so like the body they must not block.
    """

    def start(self, fn: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        if isinstance(current.get(), RunningStep):
            # Pydantic AI passes a context's ``run``. asgiref must enter that context itself, or
            # the function would not see the active language and time zone.
            if isinstance(context := getattr(fn, "__self__", None), Context):
                return loop.create_task(sync_to_async(args[0], context=context)(*args[1:]))
            return loop.create_task(sync_to_async(fn)(*args))
        done = loop.create_future()
        try:
            done.set_result(fn(*args))
        except Exception as error:
            done.set_exception(error)
        return done


sync_functions = _SyncFunctions()
