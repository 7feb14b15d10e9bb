"""Committing the writes of many workflows together."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ..db.notifications import notifier
from ..db.ownership import BatchWriter, NotWritten, Write
from ..db.worker_connection import WorkerConnection
from .service import Service

#: Told, for each token, whether its write was committed (True) or fenced.
Settle: TypeAlias = Callable[[list[tuple[Any, bool]]], None]
#: Writes of one kind share a statement and are settled together.
Kind: TypeAlias = tuple[BatchWriter, Settle]
Entry: TypeAlias = tuple[Kind, Write, Any]

_BATCH_BYTES = 32 * 1024 * 1024
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.002, 0.1


class BatchingWriter(Service):
    """While one batch commits the next gathers, so the busier it is the larger its batches."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.link = WorkerConnection(name)
        self._using_link = threading.Lock()
        self._queue: deque[Entry] = deque()
        #: Rows that were busy or failed. A write is never given up: only the fence ends it.
        self._later: list[Entry] = []
        self._retry_seconds = _MIN_RETRY_SECONDS
        self._retry_at = 0.0

    def submit(self, kind: Kind, row: Write, token: Any, *, now: bool = False) -> None:
        """With ``now``, the caller writes the row itself if nobody else is writing."""
        if now and not self._queue and self._using_link.acquire(blocking=False):
            try:
                self._write(kind, [(kind, row, token)])
            finally:
                self._using_link.release()
            if not self._later:
                return
        else:
            self._queue.append((kind, row, token))
        self.wake()

    @property
    def is_empty(self) -> bool:
        return not (self._queue or self._later or self._using_link.locked())

    def turn(self) -> float:
        with self._using_link:
            queue = self._queue
            self._flush([queue.popleft() for _ in range(len(queue))])
            if self._later and time.monotonic() >= self._retry_at:
                entries, self._later = self._later, []
                self._flush(entries, retry_seconds=min(self._retry_seconds * 2, _MAX_RETRY_SECONDS))
        if self._queue:
            return 0
        return self._retry_at - time.monotonic() if self._later else 1

    def close(self) -> None:
        with self._using_link:
            self.link.close()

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
        writer, settle = kind
        try:
            missed = writer(self.link, [entry[1] for entry in batch])
        except Exception as error:
            self.link.take_effects()
            if len(batch) > 1 and self.link.is_open:
                # One row may be to blame, and it must not hold up the others.
                for entry in batch:
                    self._write(kind, [entry], retry_seconds)
                return
            if retry_seconds >= _MAX_RETRY_SECONDS:
                self.complain(error)
            missed = dict.fromkeys(range(len(batch)), NotWritten.BUSY)
        if not missed:
            settle([(entry[2], True) for entry in batch])
        else:
            busy = {index for index, verdict in missed.items() if verdict is NotWritten.BUSY}
            settle([(e[2], i not in missed) for i, e in enumerate(batch) if i not in busy])
            if busy:
                self._later += [batch[index] for index in busy]
                self._retry_seconds = retry_seconds
                self._retry_at = time.monotonic() + retry_seconds
        if self.link.effects:
            notifier.publish(self.link.take_effects())


def _within_size(entries: list[Entry]) -> Iterator[list[Entry]]:
    start = size = 0
    for index, (_, row, _) in enumerate(entries):
        size += len(row.get("output") or row.get("error") or row.get("inputs") or "")
        if size > _BATCH_BYTES and index > start:
            yield entries[start:index]
            start, size = index, 0
    yield entries[start:]
