"""Defines ``Outcome``, the serialized result of a call or of a workflow."""

from typing import Any, NamedTuple, Self, TypeAlias

from .. import serialization
from ..errors import WorkflowRedacted
from ..serialization import PORTABLE, Payload
from ..serialization.formats import REDACTED


class Outcome(NamedTuple):
    """A return value (``output``) or an exception (``error``), as text in the named ``format``."""

    output: str | None = None
    error: str | None = None
    format: str | None = None
    #: The id of the workflow that the call started, or whose result it read.
    child: str | None = None

    @classmethod
    def of(cls, value: object, child: str | None = None) -> Self:
        """Serializes a return value."""
        text, format = serialization.dump(value)
        return cls(text, None, format, child)

    @classmethod
    def raising(
        cls, error: BaseException, *, builtin: bool = True, child: str | None = None
    ) -> Self:
        """Serializes an exception.

        ``builtin`` bypasses a custom serializer. It is meant for the engine's own errors, whose
        types a replay must always be able to read.
        """
        text, format = serialization.dump_error(error, builtin=builtin)
        return cls(None, text, format, child)

    def unless_redacted(self, what: str) -> Self:
        """Returns what a reader of another workflow's value gets: the value, or an error.

        The error is an ordinary one, which a body can catch. A redacted checkpoint would block it.
        """
        if self.format != REDACTED:
            return self
        return self.raising(WorkflowRedacted(f"{what} has been redacted."), child=self.child)

    def decode(self) -> Any:
        """Returns the value or the exception. It does not raise the exception."""
        if self.error is not None:
            return serialization.load_error(self.error, self.format)
        return serialization.load(self.output, self.format)

    def unwrap(self) -> Any:
        """Returns the value, or raises the exception."""
        if self.error is not None:
            raise self.decode()
        return self.decode()


#: The outcomes of one call, keyed by the offset from its first step id. Most calls have one, at 0.
Outcomes: TypeAlias = dict[int, Outcome]

#: The value that marks the end of a stream, as DBOS writes it.
STREAM_CLOSED = Payload('"__DBOS_STREAM_CLOSED__"', PORTABLE)
