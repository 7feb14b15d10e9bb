"""Puts the checkpoints of built-in calls, such as ``DBOS.recv``, into plain words."""

from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from django.utils.html import conditional_escape, escape, format_html
from django.utils.safestring import SafeString, mark_safe
from django.utils.translation import gettext_lazy

from ..status import BUILT_IN, NO_TOPIC, StepName

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise


class Kind(Enum):
    """A kind says how the timeline shows a checkpoint."""

    #: It changed something outside the workflow, so it is shown like one of the project's steps.
    WORK = auto()
    WAIT = auto()
    #: It only reads or notes something. It is folded away unless it failed.
    BOOKKEEPING = auto()


class Words(NamedTuple):
    """The words for one built-in call. A ``named`` form includes a topic or a key."""

    kind: Kind
    done: "StrOrPromise"
    done_named: "StrOrPromise" = ""
    waiting: "StrOrPromise" = ""
    waiting_named: "StrOrPromise" = ""


_WAITS = {
    StepName.SLEEP: Words(Kind.WAIT, gettext_lazy("Slept"), waiting=gettext_lazy("Sleeping")),
    StepName.RECV: Words(
        Kind.WAIT,
        gettext_lazy("Waited for a message"),
        gettext_lazy("Waited for the message %(name)s"),
        gettext_lazy("Waiting for a message"),
        gettext_lazy("Waiting for the message %(name)s"),
    ),
    StepName.SELECT: Words(
        Kind.WAIT,
        gettext_lazy("Waited for the first of several things"),
        gettext_lazy("Waited for the message %(name)s"),
        gettext_lazy("Waiting for the first of several things"),
        gettext_lazy("Waiting for the message %(name)s"),
    ),
    StepName.RESULT: Words(
        Kind.WAIT,
        gettext_lazy("Waited for a result"),
        gettext_lazy("Waited for the result of %(name)s"),
        gettext_lazy("Waiting for results"),
        gettext_lazy("Waiting for the result of %(name)s"),
    ),
    StepName.GET_EVENT: Words(
        Kind.WAIT,
        gettext_lazy("Waited for an event"),
        gettext_lazy("Waited for the event %(name)s"),
        gettext_lazy("Waiting for an event"),
        gettext_lazy("Waiting for the event %(name)s"),
    ),
    StepName.READ_STREAM: Words(
        Kind.WAIT,
        gettext_lazy("Read from a stream"),
        gettext_lazy("Read from the stream %(name)s"),
        gettext_lazy("Waiting for a stream"),
        gettext_lazy("Waiting for the stream %(name)s"),
    ),
    StepName.MAP: Words(
        Kind.WAIT,
        gettext_lazy("Ran a map"),
        gettext_lazy("Ran %(name)s for each item"),
        gettext_lazy("Running a map"),
        gettext_lazy("Running %(name)s for each item"),
    ),
    StepName.ASSIGN: Words(
        Kind.WAIT,
        gettext_lazy("Assigned a form, and waited for its answer"),
        waiting=gettext_lazy("Waiting for a person to answer a form"),
    ),
    StepName.ASK: Words(
        Kind.WAIT,
        gettext_lazy("Asked a workflow, and waited for its answer"),
        waiting=gettext_lazy("Waiting for an answer"),
        waiting_named=gettext_lazy("Waiting for an answer to the request %(name)s"),
    ),
}
_WORK = {
    StepName.REPLY: gettext_lazy("Replied to a request"),
    StepName.REJECT: gettext_lazy("Rejected a request"),
    StepName.SEND: gettext_lazy("Sent a message"),
    StepName.SEND_MANY: gettext_lazy("Sent messages"),
    StepName.CANCEL: gettext_lazy("Cancelled workflows"),
    StepName.RESUME: gettext_lazy("Resumed workflows"),
    StepName.RETRY: gettext_lazy("Retried workflows"),
    StepName.FORK: gettext_lazy("Forked workflows"),
    StepName.REWIND: gettext_lazy("Rewound workflows"),
    StepName.DELETE: gettext_lazy("Deleted workflows"),
    StepName.REDACT: gettext_lazy("Redacted workflows"),
    StepName.SET_DELAY: gettext_lazy("Changed a workflow's delay"),
    StepName.QUEUES: gettext_lazy("Read or changed queues"),
    StepName.SCHEDULES: gettext_lazy("Read or changed schedules"),
}
_BOOKKEEPING = {
    StepName.STATUS: gettext_lazy("Read a workflow's status"),
    StepName.WHY: gettext_lazy("Asked what a workflow is doing"),
    StepName.PROGRESS: gettext_lazy("Read a workflow's progress"),
    StepName.LIST_WORKFLOWS: gettext_lazy("Listed workflows"),
    StepName.LIST_STEPS: gettext_lazy("Listed a workflow's steps"),
    StepName.READ_HISTORY: gettext_lazy("Read an agent's conversation"),
    StepName.SET_ATTRIBUTES: gettext_lazy("Set attributes"),
    StepName.WRITE_STREAM: gettext_lazy("Wrote to a stream"),
    StepName.CLOSE_STREAM: gettext_lazy("Closed a stream"),
    StepName.NOW: gettext_lazy("Read the clock"),
    StepName.RANDOM: gettext_lazy("Drew a random number"),
    StepName.UUID: gettext_lazy("Made a UUID"),
}
WORDS: dict[str, Words] = {
    **{name.value: words for name, words in _WAITS.items()},
    **{name.value: Words(Kind.WORK, text) for name, text in _WORK.items()},
    **{name.value: Words(Kind.BOOKKEEPING, text) for name, text in _BOOKKEEPING.items()},
    StepName.SET_EVENT: Words(
        Kind.BOOKKEEPING, gettext_lazy("Set an event"), gettext_lazy("Set the event %(name)s")
    ),
    StepName.COMPENSATE: Words(
        Kind.BOOKKEEPING,
        gettext_lazy("Registered a compensation"),
        gettext_lazy("Registered the compensation %(name)s"),
    ),
    StepName.PATCH: Words(
        Kind.BOOKKEEPING, gettext_lazy("Took a patch"), gettext_lazy("Took the patch %(name)s")
    ),
}


def sentence(template: "StrOrPromise", **parts: object) -> SafeString:
    """Fills in a translated sentence as HTML. Parts are escaped unless they are marked safe."""
    escaped = {key: conditional_escape(str(part)) for key, part in parts.items()}
    return mark_safe(escape(template) % escaped)  # noqa: S308


def bold(text: object) -> SafeString:
    return format_html("<b>{}</b>", text)


def kind_of(step_name: str) -> Kind:
    """Returns a checkpoint's kind. A built-in call of another release counts as bookkeeping."""
    if words := WORDS.get(step_name):
        return words.kind
    return Kind.BOOKKEEPING if step_name.startswith(BUILT_IN) else Kind.WORK


def title(step_name: str, subject: str | None = None, *, waiting: bool = False) -> SafeString:
    """Says what a checkpoint stands for. ``subject`` is its topic or key, if that is known."""
    if step_name.startswith(StepName.PATCH):
        step_name, subject = StepName.PATCH, step_name.removeprefix(StepName.PATCH)
    if (words := WORDS.get(step_name)) is None:
        return bold(step_name)
    plain, named = words.done, words.done_named
    if waiting and words.waiting:
        plain, named = words.waiting, words.waiting_named
    if named and subject not in (None, NO_TOPIC):
        return sentence(named, name=bold(subject))
    return escape(plain)
