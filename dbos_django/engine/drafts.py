"""Saves the stream values that a step writes, and discards them if the step runs again.

A *draft* is the values that one attempt of a step has written to one stream. Readers see them at
once. If the attempt does not become the step's checkpoint, its drafts are discarded before the next
one begins. Their values stay in the table and keep their offsets, so no reader loses its place.

A step may write a value every few milliseconds, so on a worker the values wait in memory, and those
of all running steps are committed together (``worker/stream_writer.py``).
"""

import os
import threading
from dataclasses import dataclass, field

from .. import forks
from ..db.django_connection import engine_connection, in_transaction
from ..db.ownership import Write
from ..errors import StreamClosed
from ..serialization import Payload
from .draft_writes import write_drafts
from .scope import RunningStep

#: A step that has this much waiting in memory is held up until it has been committed.
_MAX_PENDING_BYTES = 128 * 1024
#: What a value adds to that beside its text.
_VALUE_BYTES = 64


def closed_error(key: str) -> StreamClosed:
    return StreamClosed(f"The stream {key!r} is closed, so it accepts no more values.")


@dataclass(slots=True, eq=False)
class Draft:
    """The state of one draft, in the process that writes it."""

    key: str
    #: True if the stream is that of the workflow's root, and False if it is the workflow's own.
    to_root: bool
    id: int = field(default_factory=lambda: int.from_bytes(os.urandom(8), signed=True))
    #: The values that wait in memory, and how many that waited before them have been committed.
    pending: list[Payload] = field(default_factory=list)
    written: int = 0
    #: True once a write has found the stream closed.
    is_closed: bool = False


class Drafts:
    """The drafts of one attempt. Any of the step's threads may use it."""

    def __init__(self, step: RunningStep) -> None:
        #: The threads that have added values since the last time that none was waiting.
        self._threads: set[int] = set()
        self._run, self._step_id, self._after = step.run, step.step_id, step.latest_checkpoints
        self._lock = threading.Lock()
        self._drafts: dict[tuple[str, bool], Draft] = {}
        self._bytes = 0
        #: True while the host has a write of these drafts to make. One at a time is enough.
        self._is_queued = False
        #: Set if values were dropped, because somebody had closed their stream while they waited.
        self.error: StreamClosed | None = None
        #: The step has asked for them to be discarded even if no other attempt follows.
        self.is_withdrawn = False

    @classmethod
    def of(cls, step: RunningStep) -> "Drafts":
        if step.drafts is None:
            with step.run.lock:
                step.drafts = step.drafts or cls(step)
        drafts: Drafts = step.drafts
        return drafts

    def draft(self, key: str, *, to_root: bool) -> Draft:
        with self._lock:
            if (key, to_root) not in self._drafts:
                self._drafts[key, to_root] = Draft(key, to_root)
            return self._drafts[key, to_root]

    @property
    def has_pending(self) -> bool:
        return self._bytes > 0

    def add(self, draft: Draft, value: Payload) -> bool:
        """Adds a value. Returns True if the caller must now ``flush``.

        It does so for a draft's first value, so that it is told if the stream is closed.
        """
        with self._lock:
            draft.pending.append(value)
            self._threads.add(threading.get_ident())
            self._bytes += _size([value])
            if not draft.written or self._bytes > _MAX_PENDING_BYTES:
                return True
            was_queued, self._is_queued = self._is_queued, True
        if not was_queued:
            self._queue()
        return False

    def row(self) -> Write:
        """Returns the row with which ``write_drafts`` commits whatever is waiting by then."""
        return self._run.with_owner({"drafts": self, "after": self._after})

    async def flush(self, *, is_async: bool) -> None:
        """Waits until the values that have been added are committed."""
        # A forked process has a copy of its parent's values, and none of the parent's threads.
        if self.has_pending and not forks.is_child_of_executor:
            host, row = self._run.host, self.row()
            is_owner = (
                await host.asave(write_drafts, row) if is_async else host.save(write_drafts, row)
            )
            if not is_owner:
                raise self._run.lose()

    async def flush_before_call(self, *, is_async: bool) -> None:
        """Keeps another call of the step, such as ``set_event``, from overtaking its values."""
        # A transaction that this thread has open may hold the row that a flush needs. It cannot
        # if this thread's own values are waiting, since any call would have flushed them.
        if (
            is_async
            or threading.get_ident() in self._threads
            or not in_transaction(engine_connection())
        ):
            await self.flush(is_async=is_async)

    def _queue(self) -> None:
        self._run.host.save_soon(write_drafts, self.row(), self._after_queued_write)

    def _after_queued_write(self) -> None:
        with self._lock:
            has_more = self._is_queued = self.has_pending
        if has_more:
            self._queue()

    def unwritten(self) -> list[tuple[Draft, Write]]:
        """Returns the drafts that have values waiting, each with its parameters for the SQL."""
        caller = self._run.acts_for
        with self._lock:
            return [
                (
                    draft,
                    {
                        "step": self._step_id,
                        "draft": draft.id,
                        "key": draft.key,
                        "to_root": draft.to_root,
                        "caller": caller and caller.id,
                        "caller_step": caller and caller.step_id,
                        "first": draft.written,
                        "items": [list(value) for value in draft.pending],
                    },
                )
                for draft in self._drafts.values()
                if draft.pending
            ]

    def committed(self, draft: Draft, count: int, *, is_closed: bool) -> None:
        """Notes that the draft's first ``count`` values have been dealt with."""
        with self._lock:
            if is_closed and count > draft.written:
                draft.is_closed = True
                # The caller that adds a draft's first value waits, and raises the error itself.
                if draft.written:
                    self.error = closed_error(draft.key)
            done = max(count - draft.written, 0)
            self._bytes -= _size(draft.pending[:done])
            del draft.pending[:done]
            draft.written += done
            if not self._bytes:
                self._threads.clear()


def _size(values: list[Payload]) -> int:
    return sum(len(value.text) + _VALUE_BYTES for value in values)
