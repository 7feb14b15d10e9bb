"""Sending and receiving messages."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Never, TypedDict, TypeVar

from django.db.models import QuerySet

from .. import arguments, causes, errors, serialization
from ..arguments import Id, Key, When
from ..db.notifications import notifier
from ..db.statements import LIVE, Database, Statement, each
from ..engine import operations
from ..engine.durable_call import DurableCall, awaitable, blocking
from ..engine.operations import NO_DEFAULT, or_default
from ..engine.outcomes import Outcome, Outcomes
from ..engine.releases import WaitTarget
from ..engine.run_results import WaitCondition
from ..engine.waiting import Wait
from ..errors import InvalidArgument
from ..serialization.classes import stored_in
from ..status import NO_TOPIC, StepName


class StoredMessage(TypedDict):
    to: str
    topic: str
    #: The idempotency key, if ``keyed``. Otherwise made by the call, so that it can be repeated.
    key: str
    keyed: bool
    text: str
    format: str


# The key share keeps a destination from being deleted, and does not hold up its execution.
_SEND = Statement(
    "send",
    f"""
    WITH given AS MATERIALIZED (
        SELECT r.*, (
            SELECT status IN {LIVE} FROM dbos_workflow_status WHERE workflow_uuid = r."to"
            FOR KEY SHARE
        ) AS live
        FROM json_to_recordset(%(messages)s::json)
            AS r("to" text, topic text, key text, keyed bool, text text, format text)
    ),
    sent AS (
        INSERT INTO dbos_notifications (
            message_uuid, destination_uuid, topic, message, serialization
        )
        SELECT CASE WHEN keyed THEN key || '::' || "to" ELSE key END, "to", topic, text, format
        FROM given WHERE live AND NOT EXISTS (SELECT FROM given WHERE live IS NULL)
        ON CONFLICT DO NOTHING RETURNING destination_uuid
    ),
    woken AS (INSERT INTO dbos_wakeups (workflow_uuid) SELECT DISTINCT * FROM sent)
    SELECT live FROM given
    """,
)


def _insert(db: Database, messages: list[StoredMessage]) -> list[bool | None]:
    """Whether each destination is live. If any is missing (None), nothing is sent."""
    db.effects.work = True
    db.effects.changed += {message["to"] for message in messages}
    return [live for (live,) in db.run(_SEND, messages=messages)]


_FORKS = Statement(
    "forks_of",
    f"""
    WITH RECURSIVE family(origin, id) AS (
        SELECT id COLLATE "C", id COLLATE "C" FROM {each("ids")} id
        UNION
        SELECT origin, workflow_uuid FROM family, LATERAL (
            SELECT workflow_uuid FROM dbos_workflow_status WHERE forked_from = family.id OFFSET 0
        ) fork
    )
    SELECT origin, id FROM family WHERE id <> origin
    """,
)


def _forks_of(db: Database, ids: list[str]) -> dict[str, list[str]]:
    """The forks of each workflow, and their forks."""
    found: dict[str, list[str]] = {id: [] for id in ids}
    for origin, id in db.run(_FORKS, ids=ids):
        found[origin].append(id)
    return found


_OLDEST = """
    FROM dbos_notifications
    WHERE destination_uuid = %(id)s::text AND topic = %(topic)s::text AND NOT consumed
    ORDER BY position LIMIT 1
"""

# Only the owner receives, so the workflow's row, which comes first in the lock order, is all the
# exclusion needed. It is locked only once there is something to take.
_CONSUME = Statement(
    "consume",
    f"""
    WITH oldest AS MATERIALIZED (
        SELECT message_uuid, (
            SELECT true FROM dbos_workflow_status WHERE workflow_uuid = oldest.destination_uuid
            FOR NO KEY UPDATE
        )
        FROM (SELECT message_uuid, destination_uuid {_OLDEST}) oldest
    )
    UPDATE dbos_notifications SET consumed = true, consumed_by_function_id = %(step)s::int
    WHERE message_uuid = (SELECT message_uuid FROM oldest) AND consumed IS NOT TRUE
    RETURNING message, serialization
    """,
)


def _consume(db: Database, id: str, topic: str, step: int) -> Outcome | None:
    rows = db.run(_CONSUME, id=id, topic=topic, step=step)
    return Outcome(rows[0][0], None, rows[0][1]) if rows else None


_PEEK = Statement("peek", f"SELECT created_at_epoch_ms {_OLDEST}")


def _oldest_arrival(db: Database, id: str, topic: str) -> int | None:
    rows = db.run(_PEEK, id=id, topic=topic)
    return rows[0][0] if rows else None


if TYPE_CHECKING:
    import typing_extensions

    # With a plain string for a topic, a message can be anything.
    M = typing_extensions.TypeVar("M", default=Any)
    D = typing_extensions.TypeVar("D", default=Never)
else:
    M, D = TypeVar("M"), TypeVar("D")


@stored_in("dbos_django.calls.messages")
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


@stored_in("dbos_django.calls.messages")
@dataclass(frozen=True)
class Message:
    """One entry for ``send_many``, with the arguments of ``send``."""

    id: Id
    message: Any
    topic: Topic[Any] | str | None = None
    idempotency_key: Key | None = None


def _stored(entry: Message) -> StoredMessage:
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


def _deliver(db: Database, batch: list[StoredMessage], to_forks: bool) -> list[bool]:
    if to_forks:
        # A key follows its message into a fork, so a fork that has copied one gets no second.
        batch = [{**message, "keyed": True} for message in batch]
    copies = list(enumerate(batch))
    reached = [False] * len(batch)
    seen = {(index, message["to"]) for index, message in copies}
    while copies:
        outcomes = _insert(db, [message for _, message in copies])
        for (index, message), live in zip(copies, outcomes, strict=True):
            if live is None and message["to"] == batch[index]["to"]:
                raise errors.not_found(message["to"])
            reached[index] |= bool(live)
        if None in outcomes:  # A fork was deleted, so nothing was sent.
            copies = [copy for copy, live in zip(copies, outcomes, strict=True) if live is not None]
        elif to_forks:
            # Read after the send, whose locks keep each destination from being forked unseen.
            forks = _forks_of(db, list({message["to"] for message in batch}))
            family = [(i, to) for i, message in enumerate(batch) for to in forks[message["to"]]]
            copies = [(i, {**batch[i], "to": to}) for i, to in family if (i, to) not in seen]
            seen.update(family)
        else:
            break
    return reached


async def _send(
    call: DurableCall,
    id: Id,
    message: M,
    topic: Topic[M] | str | None = None,
    idempotency_key: Key | None = None,
    to_forks: bool = False,
) -> bool:
    """Sends a message. False if the workflow has ended, and with ``to_forks`` all its forks too."""
    batch = [_stored(Message(id, message, topic, idempotency_key))]
    return await operations.write(
        call,
        StepName.SEND,
        lambda db: _deliver(db, batch, to_forks)[0],
        single=not to_forks,
        repeatable=True,
    )


async def _send_many(
    call: DurableCall,
    entries: Iterable[Message | tuple[Any, ...] | Mapping[str, Any]],
    to_forks: bool = False,
) -> list[bool]:
    """Sends all the messages in order or, if a workflow is missing, none."""
    if call.is_async and isinstance(entries, QuerySet):
        entries = [row async for row in entries]
    batch = [_stored(_as_message(entry)) for entry in entries]
    return await operations.write(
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

    def __init__(self, call: DurableCall, topic: str) -> None:
        self._run, self._step, self.topic = call.body, call.id, topic
        self.wait: WaitTarget = {"kind": "message", "target": self._run.id, "key": topic}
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
                notifier.wake([self._run.id])

    def _is_next(self) -> bool:
        return self._step == min(list(self._run.receivers[self.topic]), default=None)

    def is_contested(self, db: Database) -> bool:
        """An earlier call has a message to take, and the one after it may be this call's."""
        if self._is_next():
            return False
        return _oldest_arrival(db, self._run.id, self.topic) is not None

    def arrival(self, db: Database) -> int | None:
        return _oldest_arrival(db, self._run.id, self.topic) if self._is_next() else None

    def take(self, db: Database) -> Outcome | None:
        if not self._is_next():
            return None
        return _consume(db, self._run.id, self.topic, self._step)


class _Receive(Wait):
    name = StepName.RECV

    def __init__(self, call: DurableCall, inbox: Inbox) -> None:
        self.ids, self._inbox = [call.body.id], inbox

    def probe(self, db: Database) -> Outcomes:
        self._contested = self._inbox.is_contested(db)
        message = self._inbox.take(db)
        return {} if message is None else {0: message}

    def condition(self) -> WaitCondition:
        return WaitCondition(cause=self._inbox.cause, waits=[self._inbox.wait])

    def timed_out(self) -> Outcomes:
        return {} if self._contested else super().timed_out()


async def _recv(
    call: DurableCall,
    topic: Topic[M] | str | None = None,
    timeout: When | None = None,
    default: D = NO_DEFAULT,
) -> M | D:
    """The oldest unread message. At the timeout: ``default`` if given, else ``WaitTimeout``."""
    inbox = Inbox(call, topic_name(topic))
    with inbox.in_line():
        outcome = (await operations.wait(call, _Receive(call, inbox), timeout))[0]
    message: M | D = or_default(call, StepName.RECV, outcome, default)
    return message


send, asend = blocking(_send), awaitable(_send)
send_many, asend_many = blocking(_send_many), awaitable(_send_many)
recv, arecv = blocking(_recv), awaitable(_recv)
