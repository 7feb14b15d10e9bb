"""Carries context, such as the active language, from where a workflow is started to where it runs.

Each hook captures a value when the workflow is started. The values are stored in the workflow's
row, and the hooks restore them on the worker.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, Protocol

import orjson
from django.conf import settings
from django.utils import timezone, translation
from django.utils.module_loading import import_string

from .conf import config
from .errors import CodeChanged, SerializationError
from .serialization import plain_json
from .serialization.formats import TAG, explain, unwrap, wrap


class Hook(Protocol):
    """The interface of a class in ``DBOS["CONTEXT"]``. It is created once, with no arguments."""

    def capture(self) -> Any:
        """Returns a JSON value to store when a workflow is started, or None to store nothing."""

    def restore(self, value: Any) -> AbstractContextManager[object]:
        """Returns a context manager to enter around the body and around each attempt of a step."""


class Language:
    """The built-in hook that carries the active language."""

    def capture(self) -> str | None:
        language = translation.get_language()
        return None if language == settings.LANGUAGE_CODE else language

    def restore(self, value: str) -> AbstractContextManager[object]:
        return translation.override(value)


class TimeZone:
    """The built-in hook that carries the active time zone, as a name or an offset in minutes."""

    def capture(self) -> str | int | None:
        zone = timezone.get_current_timezone()
        if key := getattr(zone, "key", None):
            return None if key == settings.TIME_ZONE else str(key)
        offset = timezone.localtime(timezone.now().astimezone(), zone).utcoffset()
        return round(offset.total_seconds() / 60) if offset else 0

    def restore(self, value: str | int) -> AbstractContextManager[object]:
        fixed = isinstance(value, int)
        return timezone.override(timezone.get_fixed_timezone(int(value)) if fixed else str(value))


@cache
def _load(paths: Sequence[str]) -> dict[str, Hook]:
    own: dict[str, Hook] = {"language": Language(), "timezone": TimeZone()}
    return own | {path: import_string(path)() for path in paths}


def hooks() -> dict[str, Hook]:
    """Returns the built-in and the configured hooks, by the key under which each is stored."""
    return _load(tuple(config().context))


#: The values that ``captured_here`` has taken, by the key of their hook.
_taken: ContextVar[dict[str, Any] | None] = ContextVar("dbos_context", default=None)


@contextmanager
def captured_here() -> Iterator[None]:
    """Takes the configured hooks' values now, for a ``capture`` that runs on another thread.

    An async body's calls are made on a thread, where a hook that keeps its value on Django's
    connection is not in force.
    """
    taken = {}
    for key in config().context:
        with suppress(Exception):  # It may need a query. ``capture`` then asks it on the thread.
            taken[key] = hooks()[key].capture()
    token = _taken.set(taken)
    try:
        yield
    finally:
        _taken.reset(token)


def capture() -> str | None:
    """Returns the hooks' values as JSON. Usually there are none, and it returns None."""
    taken = _taken.get() or {}
    values = {
        key: value
        for key, hook in hooks().items()
        if (value := taken[key] if key in taken else hook.capture()) is not None
    }
    if not values:
        return None
    text = plain_json(values, "the captured context")
    if (serializer := config().serializer) is None:
        return text
    # The triggers of migration 0003 recognise an encoded context by how this text starts, so keep
    # the order of the keys.
    encoded, format = wrap(text, serializer)
    return orjson.dumps({TAG: "encoded", "format": format, "value": encoded}).decode()


def decode(captured: str) -> dict[str, Any]:
    """Returns each hook's stored value.

    If they cannot be read it raises ``CodeChanged``, which blocks the workflow. Running without
    them, as the wrong tenant for example, would never be right.
    """
    try:
        values = orjson.loads(captured)
        if values.get(TAG) == "encoded":
            values = orjson.loads(unwrap(values["value"], values["format"]).text)
        return dict(values)
    except SerializationError as error:
        raise CodeChanged(f"The stored context cannot be read. {error}") from error
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CodeChanged(f"The stored context is corrupt ({explain(error)}).") from error


@contextmanager
def restored(captured: str) -> Iterator[None]:
    """Restores the captured context for the duration of the block."""
    values = decode(captured)
    with ExitStack() as stack:
        for key, hook in hooks().items():
            if key in values:
                stack.enter_context(hook.restore(values[key]))
        yield
