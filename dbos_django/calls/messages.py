"""Messages to workflows."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Never, TypeVar

from django.db.models import QuerySet

from .. import arguments, causes, serialization
from ..arguments import Id, Key, When
from ..errors import InvalidArgument, WaitTimeout
from ..execution import helper
from ..execution.call import Call, awaitable, blocking
from ..execution.hub import hub
from ..execution.results import Need
from ..execution.watching import Watch
from ..status import StepName
from ..store import endings, messages
from ..store.db import Db
from ..store.messages import NO_TOPIC
from ..store.outcomes import Outcome, Outcomes
from ..store.parking import Wait

if TYPE_CHECKING:
    import typing_extensions

    # With a plain string for a topic, a message can be anything.
    M = typing_extensions.TypeVar("M", default=Any)
    D = typing_extensions.TypeVar("D", default=Never)
else:
    M, D = TypeVar("M"), TypeVar("D")

NO_DEFAULT: Any = object()


@dataclass(frozen=True)
class Topic(Generic[M]):
    """A topic whose messages a type checker can check: ``Topic[Address]("address")``."""

    name: str

    def __post_init__(self) -> None:
        arguments.name(self.name, "topic")


def topic_name(topic: Topic[Any] | str | None) -> str:
    if topic is None:
        return NO_TOPIC
    return topic.name if isinstance(topic, Topic) else arguments.name(topic, "topic")


@dataclass(frozen=True)
class Message:
    """One entry for ``send_many``, with the arguments of ``send``."""

    id: Id
    message: Any
    topic: Topic[Any] | str | None = None
    idempotency_key: Key | None = None


def _stored(entry: Message) -> messages.Message:
    key = arguments.optional_name(entry.idempotency_key, "idempotency key")
    if key is not None and "::" in f"{key}:":
        # It is stored as "<key>::<destination>", which must split in only one way.
        key = hashlib.sha256(key.encode()).hexdigest()
    (text, format), _ = serialization.round_trip(entry.message)
    return {
        "to": arguments.workflow_id(entry.id),
        "topic": topic_name(entry.topic),
        "key": key or arguments.new_id(),
        "keyed": key is not None,
        "text": text,
        "format": format,
    }


def _deliver(db: Db, batch: list[messages.Message], to_forks: bool) -> list[bool]:
    if to_forks:
        # A key follows its message into a fork, so a fork that has copied one gets no second.
        batch = [{**message, "keyed": True} for message in batch]
    copies = list(enumerate(batch))
    reached = [False] * len(batch)
    seen = {(index, message["to"]) for index, message in copies}
    while copies:
        outcomes = messages.send(db, [message for _, message in copies])
        for (index, message), live in zip(copies, outcomes, strict=True):
            if live is None and message["to"] == batch[index]["to"]:
                raise endings.not_found(message["to"])
            reached[index] |= bool(live)
        if None in outcomes:  # A fork was deleted, so nothing was sent.
            copies = [copy for copy, live in zip(copies, outcomes, strict=True) if live is not None]
        elif to_forks:
            # Read after the send, whose locks keep each destination from being forked unseen.
            forks = messages.forks(db, list({message["to"] for message in batch}))
            family = [(i, to) for i, message in enumerate(batch) for to in forks[message["to"]]]
            copies = [(i, {**batch[i], "to": to}) for i, to in family if (i, to) not in seen]
            seen.update(family)
        else:
            break
    return reached


async def _send(
    call: Call,
    id: Id,
    message: M,
    topic: Topic[M] | str | None = None,
    idempotency_key: Key | None = None,
    to_forks: bool = False,
) -> bool:
    """Sends a message. False if the workflow has ended, and with ``to_forks`` all its forks too."""
    batch = [_stored(Message(id, message, topic, idempotency_key))]
    return await helper.write(
        call,
        StepName.SEND,
        lambda db: _deliver(db, batch, to_forks)[0],
        single=not to_forks,
        repeatable=True,
    )


async def _send_many(
    call: Call,
    entries: Iterable[Message | tuple[Any, ...] | Mapping[str, Any]],
    to_forks: bool = False,
) -> list[bool]:
    """Sends all the messages in order or, if a workflow is missing, none."""
    if call.is_async and isinstance(entries, QuerySet):
        entries = [row async for row in entries]
    batch = [_stored(_as_message(entry)) for entry in entries]
    return await helper.write(
        call,
        StepName.SEND_MANY,
        lambda db: _deliver(db, batch, to_forks),
        single=not to_forks,
        repeatable=True,
    )


def _as_message(entry: object) -> Message:
    try:
        if isinstance(entry, Mapping):
            return Message(**entry)
        if isinstance(entry, tuple | list):
            return Message(*entry)
    except TypeError:
        pass
    if not isinstance(entry, Message):
        raise InvalidArgument(
            "send_many() takes dbos.Message objects, or their fields as tuples or dicts: "
            "id, message, and optionally topic and idempotency_key."
        )
    return entry


class Inbox:
    """One call's access to a topic. Calls that overlap get messages in the order written."""

    def __init__(self, call: Call, topic: str) -> None:
        self._run, self._step, self.topic = call.body, call.id, topic
        self.wait: Wait = {"kind": "message", "target": self._run.id, "key": topic}
        self.cause = causes.Message(None if topic == NO_TOPIC else topic)

    @contextmanager
    def in_line(self) -> Iterator[None]:
        line = self._run.receivers.setdefault(self.topic, {})
        line[self._step] = None
        try:
            yield
        finally:
            del line[self._step]
            if line:
                hub.wake([self._run.id])

    def _is_next(self) -> bool:
        return self._step == min(list(self._run.receivers[self.topic]), default=None)

    def is_contested(self, db: Db) -> bool:
        """An earlier call has a message to take, and the one after it may be this call's."""
        if self._is_next():
            return False
        return messages.oldest_arrival(db, self._run.id, self.topic) is not None

    def arrival(self, db: Db) -> int | None:
        return messages.oldest_arrival(db, self._run.id, self.topic) if self._is_next() else None

    def take(self, db: Db) -> Outcome | None:
        if not self._is_next():
            return None
        return messages.consume(db, self._run.id, self.topic, self._step)


class _Receive(Watch):
    name = StepName.RECV

    def __init__(self, call: Call, inbox: Inbox) -> None:
        self.ids, self._inbox = [call.body.id], inbox

    def probe(self, db: Db) -> Outcomes:
        self._contested = self._inbox.is_contested(db)
        message = self._inbox.take(db)
        return {} if message is None else {0: message}

    def need(self) -> Need:
        return Need(cause=self._inbox.cause, waits=[self._inbox.wait])

    def timed_out(self) -> Outcomes:
        return {} if self._contested else super().timed_out()


def or_default(call: Call, name: str, outcome: Outcome, default: Any) -> Any:
    """The default stands in for the wait's own timeout, not for another workflow's error."""
    wants_default = default is not NO_DEFAULT and outcome.error and outcome.child is None
    if wants_default and isinstance(call.decode(outcome), WaitTimeout):
        return default
    return call.deliver(name, outcome)


async def _recv(
    call: Call,
    topic: Topic[M] | str | None = None,
    timeout: When | None = None,
    default: D = NO_DEFAULT,
) -> M | D:
    """The oldest unread message. At the timeout: ``default`` if given, else ``WaitTimeout``."""
    inbox = Inbox(call, topic_name(topic))
    with inbox.in_line():
        outcome = (await helper.wait(call, _Receive(call, inbox), timeout))[0]
    message: M | D = or_default(call, StepName.RECV, outcome, default)
    return message


send, asend = blocking(_send), awaitable(_send)
send_many, asend_many = blocking(_send_many), awaitable(_send_many)
recv, arecv = blocking(_recv), awaitable(_recv)
