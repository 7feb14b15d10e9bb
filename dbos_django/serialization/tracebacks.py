"""Formats an exception's message and traceback, without running queries or taking too long.

``traceback.format_exception`` cannot promise that. It calls ``str()`` on every exception in the
chain, which evaluates a queryset among the arguments and expands a huge value in full.
"""

import traceback
from collections import deque
from types import WrapperDescriptorType
from typing import Any

from .refusal import QUERIES
from .text import shorten, text_of

#: The limits beyond which a value is not printed, and then those on a traceback's length.
_MAX_PRINTED_VALUES = 100_000
_MAX_PRINTED_CHARACTERS = 2**26
_MAX_EXCEPTIONS = 20
_MAX_LINE = 2000


class StoredTraceback(Exception):
    """The root cause given to a rebuilt exception, so that it prints its original traceback."""


def is_printable(value: object, *, chain: bool = False) -> bool:
    """Returns False if ``str(value)`` would run a query or produce an enormous string.

    With ``chain``, the causes of an exception are checked too.
    """
    pending: list[Any] = [value]
    values = characters = 0
    exceptions: set[int] = set()
    while pending:
        item = pending.pop()
        kind = type(item)
        if issubclass(kind, QUERIES):
            return False
        if issubclass(kind, BaseException):
            pending.append(item.args)
            if chain and id(item) not in exceptions:
                exceptions.add(id(item))
                pending += (item.__cause__, item.__context__)
        elif issubclass(kind, str | bytes):
            characters += len(item)
        elif issubclass(kind, list | tuple | set | frozenset | deque | dict):
            values += len(item)
            if values > _MAX_PRINTED_VALUES:
                return False
            pending += item.items() if issubclass(kind, dict) else item
    return characters <= _MAX_PRINTED_CHARACTERS


def printed(value: object) -> str:
    """Returns ``str(value)`` if that is safe, or else the name of its type."""
    return text_of(value) if is_printable(value) else f"<{type(value).__name__}>"


def message_of(exc: BaseException) -> str:
    """Returns ``str(exc)``, with type names in place of arguments that are unsafe to print."""
    prints_args = isinstance(type(exc).__str__, WrapperDescriptorType)
    if prints_args and not isinstance(exc, BaseExceptionGroup) and not is_printable(exc):
        return ", ".join(printed(arg) for arg in exc.args[:10])
    return text_of(exc)


def format_traceback(exc: BaseException) -> str:
    """Returns the traceback of an exception, its causes and its members."""
    return _format(exc, set())


def _format(exc: BaseException, seen: set[int]) -> str:
    if id(exc) in seen or len(seen) >= _MAX_EXCEPTIONS:
        return "…\n"
    seen.add(id(exc))
    if isinstance(exc, StoredTraceback):
        return str(exc).lstrip("\n") + "\n"
    parts: list[str] = []
    if exc.__cause__ is not None:
        parts += _format(exc.__cause__, seen), "\nThat was the direct cause of this:\n\n"
    elif exc.__context__ is not None and not exc.__suppress_context__:
        parts += _format(exc.__context__, seen), "\nWhile that was handled, this was raised:\n\n"
    if exc.__traceback__ is not None:
        parts += "Traceback (most recent call last):\n", *traceback.format_tb(exc.__traceback__)
    message = shorten(message_of(exc), _MAX_LINE)
    parts.append(f"{type(exc).__qualname__}{': ' if message else ''}{message}\n")
    if isinstance(notes := vars(exc).get("__notes__"), list):
        parts += (shorten(printed(note), _MAX_LINE) + "\n" for note in notes[:_MAX_EXCEPTIONS])
    if isinstance(exc, BaseExceptionGroup):
        for number, member in enumerate(exc.exceptions[:_MAX_EXCEPTIONS], 1):
            parts += f"\nMember {number} of {len(exc.exceptions)}:\n", _format(member, seen)
    return "".join(parts)
