"""Reads the values and errors that a DBOS application has stored.

Only plain JSON is read. The text never reaches our own decoder, so it cannot name a class or a
model instance, and what is checkpointed passes through the project's serializer like any value.
"""

from typing import Any, NamedTuple

from ...engine.outcomes import Outcome
from ...errors import RemoteError, SerializationError
from ...serialization.formats import PORTABLE
from ...serialization.text import parse, shorten, text_of

#: TypeScript's default format. It is plain JSON under the key "json", unless "meta" lists types.
_SUPERJSON = "js_superjson"


class Stored(NamedTuple):
    """A value or an error, as it is in the application's tables."""

    #: An event's key or a stream's offset. None for a workflow's outcome.
    key: Any
    text: str | None
    format: str | None

    def as_value(self, what: str) -> Outcome:
        """Returns the value or, if it cannot be read, an error that names ``what`` it is."""
        try:
            return Outcome.of(self._parse(what))
        except SerializationError as error:
            return Outcome.raising(error)

    def as_error(self, what: str) -> Outcome:
        """Returns a ``RemoteError`` with the stored name, message, code and data."""
        try:
            record = self._parse(what)
        except SerializationError as unreadable:
            return Outcome.raising(unreadable)
        record = record if isinstance(record, dict) else {"message": record}
        name, message = text_of(record.get("name") or "Error"), record.get("message")
        error = RemoteError(f"{name}: {message}" if message else name)
        vars(error).update(name=name, code=record.get("code"), data=record.get("data"))
        return Outcome.raising(error, builtin=False)

    def _parse(self, what: str) -> Any:
        if self.text is None:
            return None
        if self.format in (PORTABLE, _SUPERJSON):
            try:
                value = parse(self.text)
            except (ValueError, RecursionError):
                raise SerializationError(f"Cannot read {what}: it is not valid JSON.") from None
            if self.format == PORTABLE:
                return value
            if isinstance(value, dict) and "json" in value and not value.get("meta"):
                return value["json"]
        raise SerializationError(
            f"Cannot read {what}: it has the format {shorten(self.format or 'default', 100)!r}, "
            "and only plain JSON is read. Have the DBOS application write it with its portable "
            "serialization."
        )
