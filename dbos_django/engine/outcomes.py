"""A value or an exception, as it is stored."""

from typing import Any, NamedTuple, Self, TypeAlias

from .. import serialization
from ..serialization import PORTABLE, Payload


class Outcome(NamedTuple):
    output: str | None = None
    error: str | None = None
    format: str | None = None
    #: The workflow that the step started or read.
    child: str | None = None

    @classmethod
    def of(cls, value: object, child: str | None = None) -> Self:
        text, format = serialization.dump(value)
        return cls(text, None, format, child)

    @classmethod
    def raising(
        cls, error: BaseException, *, builtin: bool = True, child: str | None = None
    ) -> Self:
        """The engine's own errors skip a custom serializer, so that replay has their types."""
        text, format = serialization.dump_error(error, builtin=builtin)
        return cls(None, text, format, child)

    def decode(self) -> Any:
        """The value, or the exception as a value."""
        if self.error is not None:
            return serialization.load_error(self.error, self.format)
        return serialization.load(self.output, self.format)

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.decode()
        return self.decode()


#: The outcomes of one call, by distance from its first step id. Most calls have one, at 0.
Outcomes: TypeAlias = dict[int, Outcome]

STREAM_CLOSED = Payload('"__DBOS_STREAM_CLOSED__"', PORTABLE)
