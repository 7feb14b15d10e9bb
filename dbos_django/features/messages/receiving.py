"""Receiving messages: ``recv``, and the ``Mailbox`` that it shares with ``select``.

``recv`` marks the oldest unread message as consumed, in the transaction that saves the call's
checkpoint.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Never, TypeVar

from ... import causes
from ...arguments import When
from ...db.notifications import notifier
from ...db.statements import Database, Statement
from ...engine import operations
from ...engine.durable_call import DurableCall, async_form, sync_form
from ...engine.operations import NO_DEFAULT, or_default
from ...engine.outcomes import Outcome, Outcomes
from ...engine.releases import WaitTarget
from ...engine.run_results import WaitCondition
from ...engine.waiting import Wait
from ...engine.wakeups import RECEIVABLE
from ...status import NO_TOPIC, StepName
from .topics import M, Topic, as_topic, topic_name

if TYPE_CHECKING:
    import typing_extensions

    # D is the type of a default.
    D = typing_extensions.TypeVar("D", default=Never)
else:
    D = TypeVar("D")


async def _recv(
    call: DurableCall,
    topic: Topic[M] | str | None = None,
    timeout: When | None = None,
    default: D = NO_DEFAULT,
) -> M | D:
    """Waits for a message on a topic, and returns the oldest unread one.

    If the timeout passes, this returns ``default`` or, without one, raises ``WaitTimeout``.
    """
    mailbox = Mailbox(call, topic_name(topic))
    with mailbox.in_line():
        outcome = (await operations.wait(call, _MessageWait(call, mailbox), timeout))[0]
    message: M | D = or_default(call, StepName.RECV, outcome, default)
    if outcome.error is None:
        call.took_message()
        message = as_topic(topic).unpack(message, call.body.id)
    return message


class _MessageWait(Wait):
    """This wait ends when the call has taken a message from its mailbox."""

    name = StepName.RECV
    takes_message = True

    def __init__(self, call: DurableCall, mailbox: "Mailbox") -> None:
        self.ids, self._mailbox = [call.body.id], mailbox

    def probe(self, db: Database) -> Outcomes:
        self._contested = self._mailbox.is_contested(db)
        message = self._mailbox.take(db)
        return {} if message is None else {0: message}

    def condition(self) -> WaitCondition:
        return WaitCondition(cause=self._mailbox.cause, waits=[self._mailbox.wait])

    def timed_out(self) -> Outcomes:
        return {} if self._contested else super().timed_out()


class Mailbox:
    """A mailbox gives one ``recv`` or ``select`` call access to the messages on a topic.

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


recv, arecv = sync_form(_recv), async_form(_recv)
