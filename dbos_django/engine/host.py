"""Defines what a run needs from its host: a worker, the test helpers, or a replay check."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from ..db.ownership import BatchWriter, Write
from .claim import Claim, Claimant
from .definitions import StepDefinition, WorkflowDefinition
from .local_children import ChildPlace

T = TypeVar("T")


class ErrorTracker(ABC):
    """An error tracker, such as Sentry, needs to know which run the calling code belongs to."""

    @abstractmethod
    def watching(self, run: Any, step: str | None = None) -> AbstractContextManager[object]:
        """Is entered wherever a run's body or step runs, and where its result is reported."""

    @abstractmethod
    def flush(self) -> None:
        """Sends what is waiting, because this process is about to end without exit handlers."""


class RunHost(ABC):
    """A host gives a run its threads and saves its writes."""

    #: The worker's id, and the tag that tells this process from the worker's others.
    id = "inline"
    process = ""
    #: The digest of the code that it runs.
    code = ""
    #: Runs are to release their workflows instead of starting anything new.
    stopping = False
    #: When the lease ends, on the monotonic clock. After that, nothing new may start.
    lease_until = math.inf
    #: Histories are only replayed. Nothing new runs and nothing is written.
    dry = False
    #: Everything happens inside somebody's open transaction, as under a ``TestCase``.
    in_test_transaction = False
    #: Entered around each attempt of a step.
    around_step: Callable[[], AbstractContextManager[object]] | None = None
    tracker: ErrorTracker | None = None

    @property
    def claimant(self) -> Claimant:
        return Claimant(self.id, self.code, self.process)

    @abstractmethod
    def save(self, writer: BatchWriter, row: Write) -> bool:
        """Commits a write, however long that takes. False if it failed the ownership check."""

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
        """Whether a wait may stay in memory for a moment. ``done_lingering`` always follows."""
        return False

    def done_lingering(self, claim: Claim) -> None:  # noqa: B027
        pass

    @contextmanager
    def step_waits(self) -> Iterator[None]:
        """Is entered while a step's thread waits for another workflow."""
        yield

    def transaction_settings(self, *, in_step: bool) -> dict[str, str] | None:
        """Postgres settings that bound a transaction. With any, statements are prepared too."""
        return None

    # Only a worker has processes and threads to spare, so only it does the following.

    #: It goes on without an attempt that ignores its timeout. See ``Attempt.abandon``.
    abandons_attempts = False

    #: It commits on connections of its own. So a body's small writes can join its batches, and
    #: with ``save_soon`` a step need not wait for the commit of each stream value.
    batches_writes = False

    def save_soon(self, writer: BatchWriter, row: Write, then: Callable[[], None]) -> None:
        """Commits a write in the background. Calls ``then`` if it passed the ownership check."""
        raise NotImplementedError

    @property
    def loop_is_blocked(self) -> bool:
        return False

    @property
    def solitude(self) -> int | None:
        """A number that stays the same for as long as one workflow has the process to itself."""
        return None

    def place_for_child(
        self, parent: Any, definition: WorkflowDefinition, queue: str
    ) -> ChildPlace | None:
        """Returns a place if it could run this child at once. See ``local_children``."""
        return None

    def isolates(self, step: StepDefinition) -> bool:
        """Whether the step's attempts each get a process of their own."""
        return False

    def write_off(self, attempt: Any) -> None:
        """Stops counting on the thread of an abandoned attempt."""
        raise NotImplementedError

    def release_stuck(self, run: Any) -> None:
        """Releases the workflow of a run whose body cannot return."""
        raise NotImplementedError

    def attempt_returned(self, attempt: Any, record: Write) -> None:
        """Removes the record of an abandoned attempt, which has ended at last."""
        raise NotImplementedError
