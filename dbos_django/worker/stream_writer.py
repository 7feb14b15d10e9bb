"""Commits the stream values that running steps have written, without making the steps wait."""

import time
from collections.abc import Callable

from ..db.ownership import BatchWriter, Write
from .batch_writer import BatchingWriter

#: The least time between two commits. It is also the longest that a value waits for its turn.
_SECONDS = 0.02


class StreamWriter(BatchingWriter):
    """A writer that commits at a steady pace, however many steps are writing and however fast."""

    def __init__(self) -> None:
        super().__init__("stream writer")
        self._next_at = 0.0

    def save_soon(self, writer: BatchWriter, row: Write, then: Callable[[], None]) -> None:
        self.submit((writer, _continue), row, then)

    def turn(self) -> float:
        if self._queue:
            time.sleep(max(self._next_at - time.monotonic(), 0))
            self._next_at = time.monotonic() + _SECONDS
        return super().turn()


def _continue(answers: list[tuple[Callable[[], None], bool]]) -> None:
    for then, written in answers:
        if written:
            then()
