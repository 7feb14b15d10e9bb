"""Defines causes, which say why a workflow that has not ended is not running.

A workflow's row stores its cause twice: as JSON in ``cause``, for programs, and as text in
``detail``, for people who read the table. A cause must never contain an argument or a result,
because anyone who may view workflows can see it.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from .wording import gettext as _
from .wording import gettext_noop, ngettext, translated


@dataclass(frozen=True)
class Cause:
    """The base class of causes. Each is a code with fields, and ``str()`` describes it in words."""

    #: The name that is stored in the JSON, and the template that ``str()`` fills with the fields.
    code: ClassVar[str]
    words: ClassVar[str]
    _by_code: ClassVar[dict[str, type["Cause"]]] = {}

    def __init_subclass__(cls) -> None:
        cls._by_code[cls.code] = cls

    def __str__(self) -> str:
        return _(self.words).format_map(vars(self))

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
        """Returns the cause that a row's ``cause`` and ``detail`` columns hold, if any.

        A worker of another release may have written a code that this one does not know. It may also
        have written only ``detail``, which leaves ``cause`` out of date. In both cases the result
        is the text of ``detail``.
        """
        if detail is None:
            return None
        try:
            cause = cls.from_json(stored or {})
        except (KeyError, TypeError):
            return Described(detail)
        with translated(False):
            return cause if str(cause) == detail else Described(detail)


@dataclass(frozen=True)
class Described(Cause):
    """A cause that is known only by its text."""

    code, words = "described", "{text}"
    text: str


# These say what a workflow is waiting for. Their text completes "waiting for ...".


@dataclass(frozen=True)
class Timer(Cause):
    """The workflow is waiting for a sleep or a timer to end."""

    code, words = "timer", gettext_noop("a timer")


@dataclass(frozen=True)
class NextAttempt(Cause):
    """A step has failed, and the workflow is waiting to try it again."""

    code, words = "next_attempt", gettext_noop("attempt {number} of the step {step}")
    step: str
    number: int


@dataclass(frozen=True)
class RunningStep(Cause):
    """A ``select`` is waiting only for steps that are running."""

    code, words = "running_step", gettext_noop("a step")


@dataclass(frozen=True)
class EndOfHistory(Cause):
    """A dry run has replayed every checkpoint, and may not run anything new."""

    code, words = "end_of_history", gettext_noop("the end of its history")


@dataclass(frozen=True)
class Message(Cause):
    """The workflow is waiting to receive a message."""

    code = "message"
    topic: str | None

    def __str__(self) -> str:
        if self.topic is None:
            return _("a message")
        return _("a message on the topic {topic!r}").format(topic=self.topic)


@dataclass(frozen=True)
class Answer(Cause):
    """The workflow has asked another, and is waiting for the answer."""

    code, words = "answer", gettext_noop("the answer of {workflow!r} to the request {topic!r}")
    workflow: str
    topic: str


@dataclass(frozen=True)
class Person(Cause):
    """The workflow has assigned a form in the inbox, and is waiting for the answer."""

    code, words = "person", gettext_noop("a person to answer a form")
    #: True if it will next wake to send a reminder, and not because its time has run out.
    reminds: bool = False


@dataclass(frozen=True)
class Event(Cause):
    """The workflow is waiting for a workflow to set an event."""

    code, words = "event", gettext_noop("the event {key!r} of {workflow!r}")
    workflow: str
    key: str


@dataclass(frozen=True)
class StreamValue(Cause):
    """The workflow is waiting for a value to be written to a stream."""

    code = "stream_value"
    words = gettext_noop("value {offset} of the stream {key!r} of {workflow!r}")
    workflow: str
    key: str
    offset: int


@dataclass(frozen=True)
class Start(Cause):
    """The caller is waiting for a workflow that does not exist yet."""

    code, words = "start", gettext_noop("the workflow {workflow!r} to be started")
    workflow: str


@dataclass(frozen=True)
class Results(Cause):
    """The workflow is waiting for the results of other workflows."""

    code = "results"
    #: The id of the first of those workflows.
    workflow: str
    count: int
    #: False if any one of them will do.
    needs_all: bool = True

    def __str__(self) -> str:
        if self.count == 1:
            words = _("the result of {workflow!r}")
        elif self.needs_all:
            words = ngettext("{count:,} workflow", "{count:,} workflows", self.count)
        else:
            words = ngettext("one of {count:,} workflow", "one of {count:,} workflows", self.count)
        return words.format_map(vars(self))


@dataclass(frozen=True)
class QueuedStep(Cause):
    """The workflow has called a step on a queue, and is waiting for the child that runs it."""

    code = "queued_step"
    words = gettext_noop("the step {step}, which runs on a queue as {workflow!r}")
    step: str
    workflow: str


@dataclass(frozen=True)
class MapItems(Cause):
    """The workflow is waiting for the items of a map."""

    code = "map_items"
    name: str
    count: int
    #: True if it also waits for an operator to deal with the items that fail.
    holds: bool

    def __str__(self) -> str:
        items = ngettext(
            "the map of {name} over {count:,} item",
            "the map of {name} over {count:,} items",
            self.count,
        ).format_map(vars(self))
        held = _("{items}, of which any that fail must be retried or cancelled")
        return held.format(items=items) if self.holds else items


@dataclass(frozen=True)
class RemoteDatabase(Cause):
    """The workflow has a call to make to a DBOS application, whose database has an outage."""

    code = "remote_database"
    words = gettext_noop(
        "the database {database!r} of a DBOS application to recover ({error_type})"
    )
    database: str
    error_type: str


@dataclass(frozen=True)
class Several(Cause):
    """The workflow has several waits, in a ``select`` or in concurrent async calls."""

    code = "several"
    parts: tuple[Cause, ...]
    needs_all: bool
    #: How many further waits are not listed in ``parts``.
    more: int = 0

    def __str__(self) -> str:
        # Translators: These go between the things that a workflow is waiting for.
        named = (_(", and ") if self.needs_all else _(" or ")).join(map(str, self.parts))
        words = _("{named}, and {more:,} more") if self.more else "{named}"
        return words.format(named=named, more=self.more)

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"parts": [part.as_json() for part in self.parts]}


# These say why a workflow is blocked. Their text completes "it ...".


@dataclass(frozen=True)
class Diverged(Cause):
    """At one step id, the code does something other than what the history records."""

    code = "diverged"
    words = gettext_noop("diverges at step {position}: recorded {recorded}, now {now}")
    position: int
    recorded: str
    now: str


@dataclass(frozen=True)
class CallMoved(Cause):
    """The code makes a recorded call at a different step id than the history has it."""

    code = "call_moved"
    words = gettext_noop(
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
    """A stored value needs a class or a serializer that the code does not have."""

    code, words = "unreadable", gettext_noop("cannot read {what}: {problem}")
    what: str
    problem: str


@dataclass(frozen=True)
class Bug(Cause):
    """The workflow raised an exception that indicates a bug, and failing could compensate steps."""

    code = "bug"
    error_type: str
    step: str | None

    def __str__(self) -> str:
        if self.step:
            return _("raised {error_type} in the step {step}").format_map(vars(self))
        return _("raised {error_type} in its body").format_map(vars(self))


# These say why a worker has released a workflow for a short time. Their text completes "it ...".


@dataclass(frozen=True)
class Outage(Cause):
    """The engine's database was unreachable or could not do its work."""

    code, words = "outage", gettext_noop("met trouble with the database ({error_type})")
    error_type: str


@dataclass(frozen=True)
class RowLocked(Cause):
    """A call waited too long for a row that another transaction has locked."""

    code, words = "row_locked", gettext_noop("needs a row that a transaction holds")


@dataclass(frozen=True)
class MissingStep(Cause):
    """The workflow needs a step that this worker's code does not define."""

    code, words = "missing_step", gettext_noop("needs the step {step}")
    step: str


@dataclass(frozen=True)
class NeedsIsolation(Cause):
    """The workflow has crashed, and cannot run on a worker beside another that has."""

    code = "needs_isolation"
    words = gettext_noop("has crashed, and must run apart from others that have")


@dataclass(frozen=True)
class AttemptStillRunning(Cause):
    """An undo workflow is waiting for a timed-out attempt, a queued step or an item of a map."""

    code = "attempt_still_running"
    words = gettext_noop("waits for a step that is still running")


@dataclass(frozen=True)
class EngineError(Cause):
    """The engine itself raised an unexpected exception while it ran the workflow."""

    code, words = "engine_error", gettext_noop("met an internal error in dbos_django")
