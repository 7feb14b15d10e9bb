"""What a run needs from whoever runs it: a worker, a test, or a replay check."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from ..db.ownership import BatchWriter, Write
from .claim import Claim, Claimant

T = TypeVar("T")


class RunHost(ABC):
    id = "inline"
    #: The digest of the code that it runs.
    code = ""
    #: Runs are to hand their workflows back instead of starting anything new.
    stopping = False
    #: On the monotonic clock. Past it others may have taken over, so nothing new starts.
    lease_until = math.inf
    #: Histories are only replayed. Nothing new runs and nothing is written.
    dry = False
    #: Everything happens inside somebody's open transaction, as under a ``TestCase``.
    in_test_transaction = False
    #: Entered around each attempt of a step.
    around_step: Callable[[], AbstractContextManager[object]] | None = None

    @property
    def claimant(self) -> Claimant:
        return Claimant(self.id, self.code)

    @abstractmethod
    def save(self, writer: BatchWriter, row: Write) -> bool:
        """Commits a fenced write, however long that takes. False if it was fenced."""

    @abstractmethod
    def asave(self, writer: BatchWriter, row: Write) -> Awaitable[bool]: ...

    @abstractmethod
    def in_thread(self, fn: Callable[[], T]) -> Future[T]:
        """Runs an async workflow's sync step."""

    @abstractmethod
    def on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a sync workflow's async step."""

    @abstractmethod
    def report(self, report: Callable[[], None]) -> None:
        """Calls log handlers and signal receivers where they may block and use the ORM."""

    def may_linger(self, claim: Claim) -> bool:
        """Whether a wait may keep its place for a moment. ``done_lingering`` follows."""
        return False

    def done_lingering(self, claim: Claim) -> None:  # noqa: B027
        pass

    def transaction_settings(self, *, in_step: bool) -> dict[str, str] | None:
        """Postgres settings that bound a transaction. With any, statements are prepared too."""
        return None
