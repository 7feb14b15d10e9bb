"""Runs a step whose function is a sync wrapper around an ``async def``, as many decorators make.

Such a wrapper may pass the coroutine on, or may run it itself with ``async_to_sync``. Only a call
shows which, so the wrapper is called on a thread and whatever it returns is awaited if it can be.
"""

import dataclasses
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async

from .definitions import StepDefinition


async def call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = await sync_to_async(partial(fn, *args, **kwargs))()
    return await result if inspect.isawaitable(result) else result


def as_async(step: StepDefinition) -> StepDefinition:
    return dataclasses.replace(step, fn=partial(call, step.fn), is_async=True)
