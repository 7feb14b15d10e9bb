"""Causes: why a live workflow is not running, each as a code with fields.

A workflow's row stores its cause twice: as JSON in ``cause``, for programs, and as words in
``detail``, for people who read the table. No field holds a payload, since anyone who may see
workflows may see their causes.
"""

from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True)
class Cause:
    """The base class. ``str()`` gives the words."""

    code: ClassVar[str]
    words: ClassVar[str]
    _by_code: ClassVar[dict[str, type["Cause"]]] = {}

    def __init_subclass__(cls) -> None:
        cls._by_code[cls.code] = cls

    def __str__(self) -> str:
        return self.words.format_map(vars(self))

    def as_json(self) -> dict[str, Any]:
        return {"code": self.code, **vars(self)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Cause":
        fields = {name: value for name, value in stored.items() if name != "code"}
        if "parts" in fields:
            fields["parts"] = tuple(map(cls.from_json, fields["parts"]))
        return cls._by_code[stored["code"]](**fields)

    @classmethod
    def of_row(cls, stored: dict[str, Any] | None, detail: str | None) -> "Cause | None":
        """Reads a row's two columns.

        Another release may have written a code that this one lacks, or only the words. Then the
        words are the truth.
        """
        if detail is None:
            return None
        try:
            cause = cls.from_json(stored or {})
        except (KeyError, TypeError):
            return Described(detail)
        return cause if str(cause) == detail else Described(detail)


@dataclass(frozen=True)
class Described(Cause):
    """A cause of which only the words are known."""

    code, words = "described", "{text}"
    text: str


# What a workflow waits for. The words complete "waiting for ...".


@dataclass(frozen=True)
class Timer(Cause):
    code, words = "timer", "a timer"


@dataclass(frozen=True)
class NextAttempt(Cause):
    code, words = "next_attempt", "attempt {number} of the step {step}"
    step: str
    number: int


@dataclass(frozen=True)
class RunningStep(Cause):
    code, words = "running_step", "a step"


@dataclass(frozen=True)
class EndOfHistory(Cause):
    """Only a replay that must run nothing new waits for this."""

    code, words = "end_of_history", "the end of its history"


@dataclass(frozen=True)
class Message(Cause):
    code = "message"
    topic: str | None

    def __str__(self) -> str:
        return "a message" if self.topic is None else f"a message on the topic {self.topic!r}"


@dataclass(frozen=True)
class Event(Cause):
    code, words = "event", "the event {key!r} of {workflow!r}"
    workflow: str
    key: str


@dataclass(frozen=True)
class StreamValue(Cause):
    code, words = "stream_value", "value {offset} of the stream {key!r} of {workflow!r}"
    workflow: str
    key: str
    offset: int


@dataclass(frozen=True)
class Start(Cause):
    code, words = "start", "the workflow {workflow!r} to be started"
    workflow: str


@dataclass(frozen=True)
class Results(Cause):
    code = "results"
    #: The first of the workflows.
    workflow: str
    count: int
    #: False if any one of them will do.
    needs_all: bool = True

    def __str__(self) -> str:
        if self.count == 1:
            return f"the result of {self.workflow!r}"
        return f"{'' if self.needs_all else 'one of '}{self.count:,} workflows"


@dataclass(frozen=True)
class Several(Cause):
    """The waits of a ``select``, or of calls that an async body awaits together."""

    code = "several"
    parts: tuple[Cause, ...]
    needs_all: bool
    #: How many more there are than ``parts`` names.
    more: int = 0

    def __str__(self) -> str:
        named = (", and " if self.needs_all else " or ").join(map(str, self.parts))
        return f"{named}, and {self.more:,} more" if self.more else named

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"parts": [part.as_json() for part in self.parts]}


# Why a workflow is blocked. The words complete "it ...".


@dataclass(frozen=True)
class Diverged(Cause):
    """The code does something else at a position than the history records there."""

    code, words = "diverged", "diverges at step {position}: recorded {recorded}, now {now}"
    position: int
    recorded: str
    now: str


@dataclass(frozen=True)
class CallMoved(Cause):
    code = "call_moved"
    words = (
        "diverges at step {position}: the call of {name} that was recorded as step {recorded_at} "
        "is now step {made_at}, so a call would get another's result"
    )
    #: The earlier of the two positions.
    position: int
    name: str
    recorded_at: int
    made_at: int


@dataclass(frozen=True)
class Unreadable(Cause):
    code, words = "unreadable", "cannot read {what}: {problem}"
    what: str
    problem: str


@dataclass(frozen=True)
class Bug(Cause):
    code = "bug"
    error_type: str
    step: str | None

    def __str__(self) -> str:
        place = f"the step {self.step}" if self.step else "its body"
        return f"raised {self.error_type} in {place}"


# Why a worker has released a workflow, to be claimed again soon. The words complete "it ...".


@dataclass(frozen=True)
class Outage(Cause):
    code, words = "outage", "met trouble with the database ({error_type})"
    error_type: str


@dataclass(frozen=True)
class RowLocked(Cause):
    code, words = "row_locked", "needs a row that a transaction holds"


@dataclass(frozen=True)
class MissingStep(Cause):
    code, words = "missing_step", "needs the step {step}"
    step: str


@dataclass(frozen=True)
class NeedsIsolation(Cause):
    code, words = "needs_isolation", "has crashed, and must run apart from others that have"


@dataclass(frozen=True)
class EngineError(Cause):
    code, words = "engine_error", "met an error of the engine's"
