"""``mock_step``, which replaces a step's function in a test while keeping it a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from .. import signatures
from ..engine.definitions import StepDefinition
from ..errors import InvalidArgument
from ..features.steps import Step


@contextmanager
def mock_step(step: Step[..., Any], **options: Any) -> Iterator[mock.Mock]:
    """Replaces a step's function with a ``Mock(**options)``, which returns None by default.

    The step is still checkpointed and retried. Patching its name with ``mock.patch`` would instead
    make it an ordinary call, which every replay repeats. A method is replaced for every instance.
    """
    definition = _as_defined(step)
    if "wraps" not in options:
        options.setdefault("return_value", None)
    double = (mock.AsyncMock if definition.is_async else mock.Mock)(**options)
    double.__signature__ = signatures.signature(definition.fn)
    with mock.patch.object(definition, "fn", double):
        yield double


def _as_defined(step: Step[..., Any]) -> StepDefinition:
    """Returns the definition that the decorator made.

    Looking up a method on an instance makes a bound copy of its step, and patching that copy would
    have no effect.
    """
    if not isinstance(getattr(step, "definition", None), StepDefinition):
        raise InvalidArgument(
            f"mock_step() takes a @step or @transaction function itself, not {step!r}."
        )
    return step.unbound()[0].definition
