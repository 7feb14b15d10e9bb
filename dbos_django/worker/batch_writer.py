"""Commits the writes of many workflows together."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ..db.notifications import notifier
from ..db.ownership import BatchWriter, NotWritten, Write
from ..db.worker_connection import WorkerConnection
from .service import Service

#: Is told, for each token, whether its write committed (True) or failed the ownership check.
OnAnswer: TypeAlias = Callable[[list[tuple[Any, bool]]], None]
#: Writes of one kind share a statement and are answered together.
Kind: TypeAlias = tuple[BatchWriter, OnAnswer]
Entry: TypeAlias = tuple[Kind, Write, Any]

_BATCH_BYTES = 32 * 1024 * 1024
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.002, 0.1


class BatchingWriter(Service):
    """A service that gathers the next batch while one commits, so batches grow with the load."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.db = WorkerConnection(name)
        self._writing = threading.Lock()
        self._queue: deque[Entry] = deque()
        #: Rows that were busy or failed. A write is never given up: it commits or is refused.
        self._later: list[Entry] = []
        self._retry_seconds = _MIN_RETRY_SECONDS
        self._retry_at = 0.0

    def submit(self, kind: Kind, row: Write, token: Any, *, now: bool = False) -> None:
        """With ``now``, the caller writes the row itself if nobody else is writing."""
        if now and not self._queue and self._writing.acquire(blocking=False):
            try:
                self._write(kind, [(kind, row, token)])
            finally:
                self._writing.release()
            if not self._later:
                return
        else:
            self._queue.append((kind, row, token))
        self.wake()

    @property
    def is_empty(self) -> bool:
        return not (self._queue or self._later or self._writing.locked())

    def turn(self) -> float:
        with self._writing:
            queue = self._queue
            self._flush([queue.popleft() for _ in range(len(queue))])
            if self._later and time.monotonic() >= self._retry_at:
                entries, self._later = self._later, []
                self._flush(entries, retry_seconds=min(self._retry_seconds * 2, _MAX_RETRY_SECONDS))
        if self._queue:
            return 0
        return self._retry_at - time.monotonic() if self._later else 1

    def close(self) -> None:
        with self._writing:
            self.db.close()

    def _flush(self, entries: list[Entry], retry_seconds: float = _MIN_RETRY_SECONDS) -> None:
        kinds: defaultdict[Kind, list[Entry]] = defaultdict(list)
        for entry in entries:
            kinds[entry[0]].append(entry)
        for kind, group in kinds.items():
            for batch in _within_size(group):
                self._write(kind, batch, retry_seconds)

    def _write(
        self, kind: Kind, batch: list[Entry], retry_seconds: float = _MIN_RETRY_SECONDS
    ) -> None:
        writer, on_answer = kind
        try:
            missed = writer(self.db, [entry[1] for entry in batch])
        except Exception as error:
            self.db.take_effects()
            if len(batch) > 1 and self.db.is_open:
                # One row may be to blame, and it must not hold up the others.
                for entry in batch:
                    self._write(kind, [entry], retry_seconds)
                return
            if retry_seconds >= _MAX_RETRY_SECONDS:
                self.complain(error)
            missed = dict.fromkeys(range(len(batch)), NotWritten.BUSY)
        if not missed:
            on_answer([(entry[2], True) for entry in batch])
        else:
            busy = {index for index, reason in missed.items() if reason is NotWritten.BUSY}
            on_answer([(e[2], i not in missed) for i, e in enumerate(batch) if i not in busy])
            if busy:
                self._later += [batch[index] for index in busy]
                self._retry_seconds = retry_seconds
                self._retry_at = time.monotonic() + retry_seconds
        if self.db.effects:
            notifier.publish(self.db.take_effects())


def _within_size(entries: list[Entry]) -> Iterator[list[Entry]]:
    start = size = 0
    for index, (_, row, _) in enumerate(entries):
        size += len(row.get("output") or row.get("error") or row.get("inputs") or "")
        size += len(row.get("value", ""))
        if size > _BATCH_BYTES and index > start:
            yield entries[start:index]
            start, size = index, 0
    yield entries[start:]
