"""``History``, which keeps a long conversation in space and time that grow only with its text.

If one workflow ran every turn, each replay would run all of the earlier turns through the agent
again. If each turn were a child that is given the messages, each would store all the earlier ones.
So each turn's messages are stored once, in a stream, and a child is given only a reference.
"""

import hashlib
from dataclasses import dataclass
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter

from ... import arguments
from ...db.statements import Database
from ...engine import operations
from ...engine.durable_call import DurableCall, async_form, sync_form
from ...errors import InvalidArgument, WorkflowNotFound
from ...features.current import current
from ...features.streams.pages import PageRequest, read_page
from ...features.streams.writing import awrite_stream
from ...status import StepName

_STREAM = "pydantic_ai.history"


@dataclass(frozen=True)
class History:
    """A reference to the messages of a conversation up to some turn. ``History()`` is empty.

    It never changes, and it is small however long the conversation is. The messages belong to the
    workflow that added them, and are deleted with it.
    """

    workflow_id: str | None = None
    #: The digest of the last turn. Each turn names the one before it, so the turns that a rewind
    #: has left in the stream belong to no later history.
    last: str | None = None

    async def aadd(self, new_messages: str | bytes) -> "History":
        """In a body: stores a result's ``new_messages_json()``, and returns the longer history."""
        if not isinstance(new_messages, str | bytes):
            raise InvalidArgument(
                "A history takes a result's new_messages_json(), not "
                f"{arguments.shown(new_messages)}."
            )
        text = new_messages if isinstance(new_messages, str) else new_messages.decode()
        digest = hashlib.sha256(f"{self.last}{text}".encode()).hexdigest()[:32]
        turn = {"id": digest, "after": self.last, "source": self.workflow_id, "messages": text}
        await awrite_stream(_STREAM, turn)
        return History(current().workflow_id, digest)

    async def aread(self) -> list[ModelMessage]:
        """Returns the messages, for an agent's ``message_history``. A body stores no copy."""
        return _parse(await _aread_history(self))

    def read(self) -> list[ModelMessage]:
        return _parse(_read(self))


def _parse(turns: list[str]) -> list[ModelMessage]:
    return [message for turn in turns for message in ModelMessagesTypeAdapter.validate_json(turn)]


async def _read_history(call: DurableCall, history: History) -> list[str]:
    return await operations.reread(call, StepName.READ_HISTORY, lambda db: _turns(db, history))


_read, _aread_history = sync_form(_read_history), async_form(_read_history)


def _turns(db: Database, history: History) -> list[str]:
    known: dict[str, dict[str, Any]] = {}
    turns = []
    source, id = history.workflow_id, history.last
    while id is not None:
        if id not in known and source is not None:
            known |= _stored_turns(db, source)
        if id not in known:
            raise WorkflowNotFound(f"The messages that {source!r} had stored have been deleted.")
        turns.append(known[id]["messages"])
        source, id = known[id]["source"], known[id]["after"]
    return turns[::-1]


def _stored_turns(db: Database, id: str) -> dict[str, dict[str, Any]]:
    turns: dict[str, dict[str, Any]] = {}
    offset = 0
    while values := read_page(db, PageRequest(id, _STREAM, offset)).values:
        turns |= {turn["id"]: turn for turn in (value.unwrap() for value in values.values())}
        offset = max(values) + 1
    return turns
