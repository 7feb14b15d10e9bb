"""Messages: ``send``, ``send_many`` and ``recv``.

Any code can send a message to a workflow, optionally on a named topic. The message is a row in
``dbos_notifications``. Only the workflow's own body receives it: ``recv`` marks the oldest unread
message as consumed, in the transaction that saves the call's checkpoint.

In the SQL, ``OFFSET 0`` skips no rows. It stops Postgres from turning a subquery into a join, so
the subquery stays one index lookup for each outer row, whatever the statistics say.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Never, TypedDict, TypeVar

from django.db.models import QuerySet

from .. import arguments, causes, errors, serialization
from ..arguments import Id, Key, When
from ..db.functions import Function
from ..db.notifications import notifier
from ..db.statements import LIVE, Database, Statement, each
from ..engine import operations
from ..engine.durable_call import DurableCall, async_form, sync_form
from ..engine.operations import NO_DEFAULT, or_default
from ..engine.outcomes import Outcome, Outcomes
from ..engine.releases import WaitTarget
from ..engine.run_results import WaitCondition
from ..engine.waiting import Wait
from ..engine.wakeups import RECEIVABLE
from ..errors import InvalidArgument
from ..serialization.classes import stored_in
from ..status import NO_TOPIC, StepName
from .request_rows import Question

if TYPE_CHECKING:
    import typing_extensions

    # M is the type of a message, which is Any for a plain string topic. D is the type of a default.
    M = typing_extensions.TypeVar("M", default=Any)
    D = typing_extensions.TypeVar("D", default=Never)
else:
    M, D = TypeVar("M"), TypeVar("D")


@stored_in("dbos_django.calls.messages")
@dataclass(frozen=True)
class Topic(Generic[M]):
    """A topic names a channel and its message type, as in ``Topic[Address]("address")``."""

    name: str

    def __post_init__(self) -> None:
        arguments.name(self.name, "topic")

    def unpack(self, message: Any, workflow_id: str) -> Any:
        """Returns what ``recv`` gives a workflow for a stored message on this topic."""
        return message.value if isinstance(message, Question) else message


def as_topic(topic: Topic[M] | str | None) -> Topic[M]:
    return topic if isinstance(topic, Topic) else Topic(topic_name(topic))


def topic_name(topic: Topic[Any] | str | None) -> str:
    """Returns the text that is stored for a topic."""
    if topic is None:
        return NO_TOPIC
    return topic.name if isinstance(topic, Topic) else arguments.name(topic, "topic")


# Sending


@stored_in("dbos_django.calls.messages")
@dataclass(frozen=True)
class Message:
    """A message is one entry for ``send_many``. Its fields are the arguments of ``send``."""

    id: Id
    message: Any
    topic: Topic[Any] | str | None = None
    idempotency_key: Key | None = None


class StoredMessage(TypedDict):
    """A stored message is a checked and serialized ``Message``, ready to be inserted."""

    to: str
    topic: str
    #: The sender's idempotency key if ``keyed``. Otherwise it is a new id, which makes it safe to
    #: repeat the insert when the database's answer is lost.
    key: str
    keyed: bool
    text: str
    format: str


async def _send(
    call: DurableCall,
    id: Id,
    message: M,
    topic: Topic[M] | str | None = None,
    idempotency_key: Key | None = None,
    to_forks: bool = False,
) -> bool:
    """Sends a message to a workflow. Returns False, and sends nothing, if it has ended.

    With ``to_forks`` its forks get the message too, and False means that all of them have ended.
    """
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
    """Sends the messages in order. If any of the workflows does not exist, it sends none."""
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


def send_through(db: Database, messages: Iterable[Message]) -> None:
    """Sends messages as a part of another feature's work, which has its own transaction."""
    _deliver(db, [_stored(entry) for entry in messages], to_forks=False)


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


def stored_key(idempotency_key: Key | None) -> str | None:
    """Returns the text that stands for an idempotency key in a message's id."""
    key = arguments.optional_name(idempotency_key, "idempotency key")
    if key is not None and "::" in f"{key}:":
        # The stored id is "<key>::<destination>". A key that would make it ambiguous is hashed.
        key = hashlib.sha256(key.encode()).hexdigest()
    return key


def _stored(entry: Message) -> StoredMessage:
    key = stored_key(entry.idempotency_key)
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
    """Inserts the messages, and returns for each whether a live workflow got it."""
    if to_forks:
        # Forking copies a message together with its key. Giving every message a key therefore stops
        # a fork that has already copied this one from getting it twice.
        batch = [{**message, "keyed": True} for message in batch]
    copies = list(enumerate(batch))
    reached = [False] * len(batch)
    seen = {(index, message["to"]) for index, message in copies}
    while copies:
        liveness = _insert(db, [message for _, message in copies])
        for (index, message), live in zip(copies, liveness, strict=True):
            if live is None and message["to"] == batch[index]["to"]:
                raise errors.not_found(message["to"])
            reached[index] |= bool(live)
        if None in liveness:  # A fork was deleted, so nothing was sent. Try again without it.
            copies = [copy for copy, live in zip(copies, liveness, strict=True) if live is not None]
        elif to_forks:
            # Look for forks after the insert. Its locks make a concurrent fork either commit first
            # and show up here, or wait and then copy the message.
            forks = _forks_of(db, list({message["to"] for message in batch}))
            family = [(i, to) for i, message in enumerate(batch) for to in forks[message["to"]]]
            copies = [(i, {**batch[i], "to": to}) for i, to in family if (i, to) not in seen]
            seen.update(family)
        else:
            break
    return reached


# FOR KEY SHARE stops a destination from being deleted meanwhile, without holding up its run.
_SEND = Function(
    "send",
    "TABLE (is_live bool)",
    f"""
    BEGIN
        RETURN QUERY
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
            SELECT CASE WHEN keyed THEN key || '::' || "to" ELSE key END,
                "to", topic, text, format
            FROM given WHERE live AND NOT EXISTS (SELECT FROM given WHERE live IS NULL)
            ON CONFLICT DO NOTHING RETURNING destination_uuid
        ),
        woken AS (INSERT INTO dbos_wakeups (workflow_uuid) SELECT DISTINCT * FROM sent)
        SELECT live FROM given;
    END
    """,
)


def _insert(db: Database, messages: list[StoredMessage]) -> list[bool | None]:
    """Inserts the messages, and returns for each whether its destination is live.

    None means that the destination does not exist. In that case no message at all is inserted.
    """
    db.effects.new_work = True
    db.effects.changed += {message["to"] for message in messages}
    return [live for (live,) in _SEND.run(db, messages=messages)]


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
    """Returns the forks of each workflow, including forks of forks."""
    found: dict[str, list[str]] = {id: [] for id in ids}
    for origin, id in db.run(_FORKS, ids=ids):
        found[origin].append(id)
    return found


# Receiving


async def _recv(
    call: DurableCall,
    topic: Topic[M] | str | None = None,
    timeout: When | None = None,
    default: D = NO_DEFAULT,
) -> M | D:
    """Waits for a message on a topic, and returns the oldest unread one.

    If the timeout passes, this returns ``default`` or, without one, raises ``WaitTimeout``.
    """
    inbox = Inbox(call, topic_name(topic))
    with inbox.in_line():
        outcome = (await operations.wait(call, _MessageWait(call, inbox), timeout))[0]
    message: M | D = or_default(call, StepName.RECV, outcome, default)
    if outcome.error is None:
        call.took_message()
        message = as_topic(topic).unpack(message, call.body.id)
    return message


class _MessageWait(Wait):
    """This wait ends when the call has taken a message from its inbox."""

    name = StepName.RECV
    takes_message = True

    def __init__(self, call: DurableCall, inbox: "Inbox") -> None:
        self.ids, self._inbox = [call.body.id], inbox

    def probe(self, db: Database) -> Outcomes:
        self._contested = self._inbox.is_contested(db)
        message = self._inbox.take(db)
        return {} if message is None else {0: message}

    def condition(self) -> WaitCondition:
        return WaitCondition(cause=self._inbox.cause, waits=[self._inbox.wait])

    def timed_out(self) -> Outcomes:
        return {} if self._contested else super().timed_out()


class Inbox:
    """An inbox gives one ``recv`` or ``select`` call access to the messages on a topic.

    An async body can have several calls waiting on one topic. They form a line and get messages in
    the order in which the body made the calls.
    """

    def __init__(self, call: DurableCall, topic: str) -> None:
        self._run, self._step, self.topic = call.body, call.id, topic
        self.wait: WaitTarget = {"kind": "message", "target": self._run.id, "key": topic}
        self.cause = causes.Message(None if topic == NO_TOPIC else topic)

    @contextmanager
    def in_line(self) -> Iterator[None]:
        """Keeps this call in the topic's line. When it leaves, the others are woken."""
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
        """Returns whether an earlier call in the line has yet to take a message that is there.

        Another message may be behind that one, so this call cannot yet tell whether it has one.
        """
        if self._is_next():
            return False
        return _oldest_arrival(db, self._run.id, self.topic) is not None

    def arrival(self, db: Database) -> int | None:
        """Returns when the message that ``take`` would return arrived, if there is one."""
        return _oldest_arrival(db, self._run.id, self.topic) if self._is_next() else None

    def take(self, db: Database) -> Outcome | None:
        """Consumes the oldest message, if there is one and this call is first in line."""
        if not self._is_next():
            return None
        return _consume(db, self._run.id, self.topic, self._step)


_OLDEST = f"""
    FROM dbos_notifications
    WHERE destination_uuid = %(id)s::text AND topic = %(topic)s::text AND {RECEIVABLE}
    ORDER BY position LIMIT 1
"""

# Only the run that owns a workflow receives its messages, so locking the workflow's row is enough.
# That row comes before the message's in the lock order. It is locked only if there is a message.
_CONSUME = Statement(
    "consume",
    f"""
    WITH oldest AS MATERIALIZED (
        SELECT message_uuid, (
            SELECT true FROM dbos_workflow_status WHERE workflow_uuid = oldest.destination_uuid
            FOR NO KEY UPDATE
        )
        FROM (SELECT message_uuid, destination_uuid {_OLDEST}) oldest
    ),
    taken AS (
        UPDATE dbos_notifications SET consumed = true, consumed_by_function_id = %(step)s::int,
            request_state = CASE request_state WHEN 'open' THEN 'taken' ELSE request_state END,
            expires_at = CASE request_state WHEN 'open' THEN NULL ELSE expires_at END
        WHERE message_uuid = (SELECT message_uuid FROM oldest) AND consumed IS NOT TRUE
        RETURNING message, serialization
    )
    SELECT message, serialization FROM oldest LEFT JOIN taken ON true
    """,
)


def _consume(db: Database, id: str, topic: str, step: int) -> Outcome | None:
    """Marks the oldest unread message as consumed by a step, and returns it."""
    while rows := db.run(_CONSUME, id=id, topic=topic, step=step):
        [(text, format)] = rows
        if text is not None:  # Otherwise it was a request, and has just been withdrawn.
            return Outcome(output=text, format=format)
    return None


_PEEK = Statement("peek", f"SELECT created_at_epoch_ms {_OLDEST}")


def _oldest_arrival(db: Database, id: str, topic: str) -> int | None:
    rows = db.run(_PEEK, id=id, topic=topic)
    return rows[0][0] if rows else None


send, asend = sync_form(_send), async_form(_send)
send_many, asend_many = sync_form(_send_many), async_form(_send_many)
recv, arecv = sync_form(_recv), async_form(_recv)
