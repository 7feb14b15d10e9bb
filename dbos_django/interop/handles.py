"""Defines ``RemoteHandle``, the reference to a workflow of a real DBOS application."""

from dataclasses import dataclass, field
from typing import TypeVar

from .. import arguments, errors
from ..engine.durable_call import DurableCall, async_method, sync_method
from ..features.handles import Handle, Progress
from ..features.remote import calls
from ..features.remote.addresses import RemoteId
from ..features.remote.tables import Application, Question
from ..features.streams.pages import NO_PAGE, REMOTE_PAGE, remote_page
from ..status import Status, StepName
from ..wording import gettext as _

R_co = TypeVar("R_co", covariant=True)


@dataclass(frozen=True, slots=True)
class RemoteHandle(Handle[R_co], arguments.RemoteReference):
    """A handle that also says in which schema and database its workflow is.

    Pass the handle itself, and not its id, to ``send``, ``cancel``, ``get_event`` and the others.
    """

    schema: str = field(default="dbos", kw_only=True)
    database: str | None = field(default=None, kw_only=True)

    async def _read_status(self, call: DurableCall, name: str) -> Status:
        id = RemoteId.of(self)

        def query(app: Application) -> str:
            return _existing(id, app.ask([Question(id, "start")])[0].status).value

        return Status(await calls.perform(call, id.system, name, query, writes=False))

    async def _status(self, call: DurableCall) -> Status:
        """Returns the workflow's status, or raises ``WorkflowNotFound``."""
        return await self._read_status(call, StepName.STATUS)

    async def _why(self, call: DurableCall) -> str:
        """Returns one sentence that says where the workflow is, and its status there."""
        status = await self._read_status(call, StepName.WHY)
        sentence = _("The DBOS application that runs {workflow!r} has it as {status}.")
        return sentence.format(workflow=RemoteId.of(self), status=status.value)

    async def _progress(
        self, call: DurableCall, stream: str | None = None, offset: int = 0
    ) -> Progress:
        """Returns the status, the events and a page of one stream, without waiting."""
        id, key = RemoteId.of(self), arguments.optional_name(stream, "stream key")
        questions = [Question(id, "event")]
        if key is not None:
            questions += [
                Question(id, "stream", key, arguments.integer(offset, "offset"), REMOTE_PAGE)
            ]

        def query(app: Application) -> Progress:
            events, *values = app.ask(questions)
            status = _existing(id, events.status)
            page = remote_page(questions[-1], values[0]) if values else NO_PAGE
            return Progress(
                status=status,
                events={
                    item.key: item.as_value(f"the event {item.key!r} of {id!r}").unwrap()
                    for item in events.items
                    if item.key is not None
                },
                values=[outcome.unwrap() for outcome in page.values.values()],
                offset=max(page.values, default=offset - 1) + 1,
                done=status.ended and len(page.values) < REMOTE_PAGE,
                offsets=list(page.values),
            )

        return await calls.perform(call, id.system, StepName.PROGRESS, query, writes=False)

    status, astatus = sync_method(_status), async_method(_status)  # type: ignore[arg-type]
    why, awhy = sync_method(_why), async_method(_why)  # type: ignore[arg-type]
    progress, aprogress = sync_method(_progress), async_method(_progress)  # type: ignore[arg-type]


def _existing(id: RemoteId, status: str | None) -> Status:
    if status is None:
        raise errors.not_found(id)
    return Status(status)
