"""Inspects the functions that users decorate."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction


def signature(fn: Callable[..., Any]) -> inspect.Signature:
    """Returns a function's signature, even if it is annotated with a name that is not defined.

    Since Python 3.14, such a name needs no quotes, and is usually imported under ``TYPE_CHECKING``.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(fn, annotation_format=Format.FORWARDREF)
    return inspect.signature(fn)


def wraps_async(fn: Callable[..., Any]) -> bool:
    """Returns whether a function is async, or a ``functools.wraps`` wrapper of one that is."""
    return iscoroutinefunction(inspect.unwrap(fn, stop=iscoroutinefunction))
