"""Sending messages: ``send`` and ``send_many``."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from django.db.models import QuerySet

from ... import arguments, errors, serialization
from ...arguments import Id, Key
from ...db.functions import Function
from ...db.statements import LIVE, Database, Statement, each
from ...engine import operations
from ...engine.batched_calls import BatchedCall, BatchedForm
from ...engine.durable_call import DurableCall, async_form, sync_form
from ...errors import InvalidArgument
from ...serialization.classes import stored_in
from ...status import StepName
from ..remote import calls as remote_calls
from ..remote.addresses import RemoteId
from .topics import M, Topic, topic_name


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
    if isinstance(id, arguments.RemoteReference):
        if to_forks:
            raise InvalidArgument("to_forks does not work for a workflow of a DBOS application.")
        key = stored_key(idempotency_key)
        return await remote_calls.send(call, RemoteId.of(id), message, topic_name(topic), key)
    batch = [_stored(Message(id, message, topic, idempotency_key))]
    return await operations.write(
        call,
        StepName.SEND,
        lambda db: _deliver(db, batch, to_forks)[0],
        single=not to_forks,
        repeatable=True,
        batched=None if to_forks or batch[0]["keyed"] else _in_batch(batch[0]),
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


_SEND_IN_BATCH = BatchedForm(
    "send_in_batch",
    "target text, topic text, key text, value text, value_format text",
    checks=f"""
        SELECT *, true AS wakes, (
            SELECT status IN {LIVE} FROM dbos_workflow_status WHERE workflow_uuid = owned.target
            FOR KEY SHARE SKIP LOCKED
        ) IS TRUE AS is_plain
        FROM owned
    """,
    writes="""
    sent AS (
        INSERT INTO dbos_notifications (
            message_uuid, destination_uuid, topic, message, serialization
        )
        SELECT key, target, topic, value, value_format FROM calls
    )
    """,
)


def _in_batch(message: StoredMessage) -> BatchedCall:
    values = {
        "target": message["to"],
        "topic": message["topic"],
        "key": message["key"],
        "value": message["text"],
        "value_format": message["format"],
    }
    return BatchedCall(_SEND_IN_BATCH, values, result=True)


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


send, asend = sync_form(_send), async_form(_send)
send_many, asend_many = sync_form(_send_many), async_form(_send_many)
