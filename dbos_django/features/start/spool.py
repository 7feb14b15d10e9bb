"""Holds the rows of a large ``start_many()`` in a temporary file until they have been committed.

A generator can be read only once, and it may be slow or make queries of its own. So it is read to
its end before the transaction begins, and a transaction that is tried again reads the file again.
"""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

import orjson

from .inserts import NewWorkflow


class _Extent(NamedTuple):
    """This is where one batch is in the file."""

    offset: int
    size: int


class Spool:
    """A spool is a list of batches of rows. The first is in memory, so a small call has no file."""

    def __init__(self) -> None:
        self._batches: list[list[NewWorkflow] | _Extent] = []
        self._file: IO[bytes] | None = None

    def add(self, batch: list[NewWorkflow]) -> None:
        self._batches.append((self._batches and self._write(batch)) or batch)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[NewWorkflow]]:
        for batch in self._batches:
            yield self._read(batch) if isinstance(batch, _Extent) else batch

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _write(self, batch: list[NewWorkflow]) -> _Extent | None:
        """Returns None if the disk is full or read-only. The batch then stays in memory."""
        data = orjson.dumps(batch)
        with suppress(OSError):
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            offset = self._file.tell()
            if self._file.write(data) == len(data):
                return _Extent(offset, len(data))
        return None

    def _read(self, extent: _Extent) -> list[NewWorkflow]:
        assert self._file is not None
        self._file.seek(extent.offset)
        batch: list[NewWorkflow] = orjson.loads(self._file.read(extent.size))
        return batch
