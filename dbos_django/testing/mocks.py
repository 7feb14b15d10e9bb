"""Replacing what a step does, and nothing else about it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from ..calls.steps import Step


@contextmanager
def mock_step(step: Step[..., Any], **options: Any) -> Iterator[mock.Mock]:
    """Swaps a step's function for a ``Mock(**options)``, which returns None unless told otherwise.

    The step is still recorded and retried. Patching its name instead would make it a plain call,
    which every replay would repeat.
    """
    definition = step.definition
    double = (mock.AsyncMock if definition.is_async else mock.Mock)(
        **{"return_value": None} | options
    )
    double.__signature__ = inspect.signature(definition.fn)
    with mock.patch.object(definition, "fn", double):
        yield double
