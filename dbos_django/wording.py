"""Translates the engine's words where the admin shows them, and nowhere else.

Causes and the answers of ``why()`` are also stored, logged and compared, so they must not depend on
the active language. The functions here return English, except inside ``with translated():``. They
have the names that ``makemessages`` looks for.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from django.utils import translation

_translating = ContextVar("dbos_translating", default=False)


@contextmanager
def translated(on: bool = True) -> Iterator[None]:
    """Makes the functions of this module use the active language."""
    token = _translating.set(on)
    try:
        yield
    finally:
        _translating.reset(token)


def gettext(message: str) -> str:
    return translation.gettext(message) if _translating.get() else message


def ngettext(singular: str, plural: str, number: int) -> str:
    if _translating.get():
        return translation.ngettext(singular, plural, number)
    return singular if number == 1 else plural


def gettext_noop(message: str) -> str:
    """Only marks a message. Unlike Django's, it can be called before there are settings."""
    return message
