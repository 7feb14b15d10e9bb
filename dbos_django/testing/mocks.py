"""Replacing what a step does, and nothing else about it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from ..engine.definitions import StepDefinition
from ..errors import InvalidArgument
from ..features.steps import Step


@contextmanager
def mock_step(step: Step[..., Any], **options: Any) -> Iterator[mock.Mock]:
    """Swaps a step's function for a ``Mock(**options)``, which returns None unless told otherwise.

    The step is still recorded and retried. Patching its name instead would make it a plain call,
    which every replay would repeat. A method is swapped for every instance.
    """
    definition = _as_defined(step)
    if "wraps" not in options:
        options.setdefault("return_value", None)
    double = (mock.AsyncMock if definition.is_async else mock.Mock)(**options)
    double.__signature__ = inspect.signature(definition.fn)
    with mock.patch.object(definition, "fn", double):
        yield double


def _as_defined(step: object) -> StepDefinition:
    """Looking up a method makes a bound copy of its step, which no workflow would ever call."""
    definition = getattr(step, "definition", None)
    if not isinstance(definition, StepDefinition):
        raise InvalidArgument(
            f"mock_step() takes a @step or @transaction function itself, not {step!r}."
        )
    if inspect.ismethod(bound := definition.fn):
        owner = bound.__self__
        for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
            for member in vars(cls).values():
                found = member.__func__ if type(member) is classmethod else member
                if type(found) is Step and found.definition.fn is bound.__func__:
                    return found.definition
    return definition
