"""Defines ``Handle``, the reference to a workflow that ``start()`` returns, and ``gather()``."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum
from typing import Any, Generic, Literal, TypeVar, overload

from asgiref.sync import markcoroutinefunction

from .. import arguments
from ..arguments import Id, When
from ..db.statements import Database
from ..engine import histories, operations
from ..engine.durable_call import DurableCall, Work, async_method, drive, sync_method
from ..engine.outcomes import Outcome
from ..errors import InvalidArgument
from ..inspection import maps, why
from ..inspection.maps import MapProgress
from ..serialization import formats
from ..serialization.classes import stored_in
from ..status import Status, StepName
from . import results
from .events import all_events
from .remote.addresses import id_of
from .results import result_of, results_of
from .streams.pages import NO_PAGE, PageRequest, read_page

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


@stored_in("dbos_django.calls.handles")
class Removed(Enum):
    """What ``Handle.steps()`` gives in the place of an output that ``redact()`` has removed."""

    REDACTED = "redacted"


REDACTED = Removed.REDACTED


@stored_in("dbos_django.calls.handles")
@dataclass(frozen=True, kw_only=True)
class StepInfo:
    """One checkpoint, as ``Handle.steps()`` returns it."""

    function_id: int
    function_name: str
    output: Any
    error: Exception | None
    child_workflow_id: str | None
    started_at: datetime | None
    completed_at: datetime | None


@stored_in("dbos_django.calls.handles")
@dataclass(frozen=True, kw_only=True)
class Progress:
    """A workflow's status and what it has published so far, as ``Handle.progress()`` returns it."""

    status: Status
    events: dict[str, Any]
    #: The stream's values from the offset asked for, and the offset to ask for next.
    values: list[Any]
    offset: int
    #: The workflow has ended, and nothing is left to read.
    done: bool
    #: The items of its calls of ``map``. None if it has made none.
    map: MapProgress | None = None
    #: The offset of each of the values.
    offsets: list[int] = field(default_factory=list, compare=False)
    #: The offsets of earlier values that are to be forgotten, because their step has run again.
    discarded: list[int] = field(default_factory=list)


@stored_in("dbos_django.calls.handles")
@dataclass(frozen=True, slots=True)
class Handle(arguments.Reference, Generic[R_co]):
    """A reference to a workflow, through which to read its status and its result.

    It holds only an id, so it can be stored, sent and passed to other workflows.
    """

    id: str
    #: False if the start that returned it found an existing workflow.
    created: bool = field(default=True, compare=False)

    def result(self, timeout: When | None = None, wait_for_start: bool = False) -> R_co:
        """Waits for the workflow's value, or raises its exception."""
        call = DurableCall("result", is_async=False)
        work = result_of(call, id_of(self), timeout, wait_for_start=wait_for_start)
        result: R_co = drive(call.result(work))
        return result

    @markcoroutinefunction
    def aresult(self, timeout: When | None = None, wait_for_start: bool = False) -> Work[R_co]:
        call = DurableCall("aresult", is_async=True)
        return call.result(result_of(call, id_of(self), timeout, wait_for_start=wait_for_start))

    async def _status(self: "Handle[Any]", call: DurableCall) -> Status:
        """Returns the workflow's status, or raises ``WorkflowNotFound``."""
        return Status(
            await operations.read(
                call, StepName.STATUS, lambda db: results.read_status(db, self.id)
            )
        )

    async def _why(self: "Handle[Any]", call: DurableCall) -> str:
        """Returns one sentence that says what the workflow is doing or waiting for."""
        return await operations.read(call, StepName.WHY, lambda db: why.why(db, self.id))

    async def _steps(
        self: "Handle[Any]", call: DurableCall, limit: int | None = None, offset: int = 0
    ) -> list[StepInfo]:
        """Returns the workflow's checkpoints, in order."""
        page = arguments.page(limit, offset)
        arguments.workflow_id(self)  # It refuses a remote handle.

        def work(db: Database) -> list[list[Any]]:
            if not (rows := histories.steps(db, self.id, page)):
                results.read_status(db, self.id)  # Raises if the workflow does not exist.
            return rows

        def value(text: str | None, format: str | None) -> Any:
            is_removed = text is not None and format == formats.REDACTED
            return REDACTED if is_removed else call.decode(Outcome(text, None, format))

        def exception(text: str, format: str | None) -> Any:
            return call.decode(Outcome(None, text, format).unless_redacted("The step's error"))

        rows = await operations.read(call, StepName.LIST_STEPS, work)
        return [
            StepInfo(
                function_id=id,
                function_name=name,
                output=None if error else value(output, format),
                error=exception(error, format) if error else None,
                child_workflow_id=child,
                started_at=started and arguments.from_epoch_ms(started),
                completed_at=completed and arguments.from_epoch_ms(completed),
            )
            for id, name, output, error, format, child, started, completed in rows
        ]

    async def _progress(
        self: "Handle[Any]", call: DurableCall, stream: str | None = None, offset: int = 0
    ) -> Progress:
        """Returns the status, the events and a page of one stream, without waiting."""
        key, offset = (
            arguments.optional_name(stream, "stream key"),
            arguments.integer(offset, "offset"),
        )

        def work(db: Database) -> Progress:
            # The status is read first. If it says ended, what is read after it is complete.
            status = Status(results.read_status(db, self.id))
            page = read_page(db, PageRequest(self.id, key, offset)) if key else NO_PAGE
            events = all_events(db, self.id)
            following = max(page.values, default=offset - 1) + 1
            more = (
                key
                and page.values
                and read_page(db, PageRequest(self.id, key, following, 1)).values
            )
            return Progress(
                status=status,
                events={name: outcome.decode() for name, outcome in events.items()},
                values=[outcome.decode() for outcome in page.values.values()],
                offset=following,
                done=status.ended and not more,
                map=maps.progress(db, self.id),
                offsets=list(page.values),
                discarded=page.discarded,
            )

        return await operations.read(call, StepName.PROGRESS, work)

    status, astatus = sync_method(_status), async_method(_status)
    why, awhy = sync_method(_why), async_method(_why)
    steps, asteps = sync_method(_steps), async_method(_steps)
    progress, aprogress = sync_method(_progress), async_method(_progress)


def handle(id: Id) -> Handle[Any]:
    """Returns a handle for an id. It makes no query, so the workflow need not exist."""
    return Handle(arguments.workflow_id(id))


def _gather(
    what: str, handles: Iterable[Handle[Any]], return_exceptions: bool, timeout: When | None
) -> Work[list[Any]]:
    if not isinstance(handles, Iterable):
        raise InvalidArgument(f"{what}() takes one list of handles: {what}([first, second]).")
    ids = []
    # A generator may start children. It is consumed before this call takes its own positions in
    # the history, so that the starts come first.
    for item in handles:
        if not isinstance(item, Handle):
            raise InvalidArgument(
                f"{what}() takes handles, not {type(item).__name__}. Get one from .start()."
            )
        ids.append(id_of(item))
    call = DurableCall(what, is_async=what == "agather")
    call.reserve_ids(len(ids))
    return call.result(results_of(call, ids, timeout, return_exceptions=return_exceptions))


@overload
def gather(
    handles: Iterable[Handle[R]],
    return_exceptions: Literal[False] = ...,
    timeout: When | None = ...,
) -> list[R]: ...
@overload
def gather(
    handles: Iterable[Handle[R]], return_exceptions: bool, timeout: When | None = ...
) -> list[R | Exception]: ...
def gather(
    handles: Iterable[Handle[Any]], return_exceptions: bool = False, timeout: When | None = None
) -> list[Any]:
    """Returns all the results, in order. The first failure is raised without waiting further."""
    return drive(_gather("gather", handles, return_exceptions, timeout))


@overload
def agather(
    handles: Iterable[Handle[R]],
    return_exceptions: Literal[False] = ...,
    timeout: When | None = ...,
) -> Work[list[R]]: ...
@overload
def agather(
    handles: Iterable[Handle[R]], return_exceptions: bool, timeout: When | None = ...
) -> Work[list[R | Exception]]: ...
@markcoroutinefunction
def agather(
    handles: Iterable[Handle[Any]], return_exceptions: bool = False, timeout: When | None = None
) -> Work[list[Any]]:
    return _gather("agather", handles, return_exceptions, timeout)
