"""Defines ``remote()``, which stands for a workflow of a real DBOS application."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypedDict, Unpack

from asgiref.sync import markcoroutinefunction

from .. import arguments
from ..arguments import Key
from ..engine.durable_call import Arguments, DurableCall, Work, drive
from ..engine.fingerprints import fingerprint
from ..engine.run import WorkflowRun
from ..engine.scope import current
from ..errors import InvalidArgument, UsageError, WorkflowExists
from ..features.queues.limits import Queue, optional_queue_name
from ..features.remote import calls
from ..features.remote.addresses import System, id_of
from ..features.remote.tables import Application, NewWorkflows
from ..features.results import result_of
from ..features.start.starter import Options, as_tuple
from ..features.workflows import StartOptions, named
from ..serialization.plain import portable_json
from .handles import RemoteHandle


class Started(TypedDict):
    """What the checkpoint of a start holds."""

    ids: list[str]
    created: bool


class RemoteWorkflow:
    """A remote workflow object starts one workflow function of a DBOS application.

    It has the methods of a ``Workflow`` that such an application can honour.
    """

    def __init__(
        self, name: str, queue: str, schema: str, database: str | None, names: dict[str, Any]
    ) -> None:
        self.name, self.queue, self.schema, self.database = name, queue, schema, database
        self._names = names
        #: A workflow of ours checks the options and holds them. It is never started.
        self._holder = named(name)

    def __repr__(self) -> str:
        return f"<remote workflow {self.name}>"

    @property
    def system(self) -> System:
        return System.at(self.schema, self.database)

    def using(self, **options: Unpack[StartOptions]) -> Self:
        """Returns a copy that starts with these options. They are ours, except for ``subject``."""
        if "subject" in options:
            raise InvalidArgument("A DBOS application has no subjects. Use attributes= instead.")
        other = copy.copy(self)
        other._holder = self._holder.using(**options)
        return other

    def handle(self, id: Key) -> RemoteHandle[Any]:
        """Returns a handle for any id in the same application. It makes no query."""
        return self._handle(arguments.name(id, "workflow id"), created=True)

    def start(self, /, *args: Any, **kwargs: Any) -> RemoteHandle[Any]:
        """Queues the workflow, as part of the transaction that is open on its database, if any."""
        call = DurableCall("start", is_async=False)
        return drive(call.result(self._start_one(call, args, kwargs)))

    @markcoroutinefunction
    def astart(self, /, *args: Any, **kwargs: Any) -> Work[RemoteHandle[Any]]:
        call = DurableCall("astart", is_async=True)
        return call.result(self._start_one(call, args, kwargs))

    def start_many(self, batch: Iterable[Sequence[Any]]) -> list[RemoteHandle[Any]]:
        """Starts one workflow for each tuple of arguments. Either all start or none does."""
        return drive(self._start_many(batch, "start_many", is_async=False))

    @markcoroutinefunction
    def astart_many(self, batch: Iterable[Sequence[Any]]) -> Work[list[RemoteHandle[Any]]]:
        return self._start_many(batch, "astart_many", is_async=True)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Starts the workflow and waits for its result. Only a body can do this."""
        if not isinstance(run := current.get(), WorkflowRun):
            raise UsageError(
                f"{self.name} is a remote workflow, and only a workflow's body can call it. "
                "Here, use .start(...), and .result() on the handle if you need to wait."
            )
        call = DurableCall(self.name, is_async=run.concurrent is not None)
        call.reserve_ids(2)  # One step id is for the start, and one for the result.
        work = call.result(self._start_and_wait(call, args, kwargs))
        return work if call.is_async else drive(work)

    @markcoroutinefunction
    def acall(self, /, *args: Any, **kwargs: Any) -> Work[Any]:
        """Does the same as a call, in an async workflow."""
        return self(*args, **kwargs)  # type: ignore[no-any-return]

    def _handle(self, id: str, *, created: bool) -> RemoteHandle[Any]:
        return RemoteHandle(id, created, schema=self.schema, database=self.database)

    async def _start_and_wait(
        self, call: DurableCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        handle = await self._start_one(call.part(0), args, kwargs)
        return await result_of(call.part(1), id_of(handle))

    async def _start_one(
        self, call: DurableCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> RemoteHandle[Any]:
        return (await self._start(call, [(args, kwargs)]))[0]

    def _start_many(
        self, batch: Iterable[Sequence[Any]], what: str, *, is_async: bool
    ) -> Work[list[RemoteHandle[Any]]]:
        if self._holder.options.id or self._holder.options.dedup_key:
            raise InvalidArgument(
                "start_many() cannot give one id or dedup_key to many workflows. "
                "Call start() for each."
            )
        starts: list[Arguments] = [(as_tuple(args), {}) for args in batch]
        call = DurableCall(what, is_async=is_async)
        return call.result(self._start(call, starts))

    async def _start(self, call: DurableCall, starts: list[Arguments]) -> list[RemoteHandle[Any]]:
        options, step_name = self._holder.options, f"remote:{self.name}"
        if call.run is not None:
            call.fingerprints = [fingerprint(starts, options.id, options.dedup_key)]
        shared = self._shared_fields(call, options, calls.token_of(call, step_name))
        # A replay does not serialize the arguments again.
        inputs = {
            options.id or _new_id(call, shared.token, index): portable_json(
                {"positionalArgs": args, "namedArgs": kwargs}, "the arguments"
            )
            for index, (args, kwargs) in enumerate(starts if call.unrecorded(step_name) else ())
        }
        started = await calls.perform(
            call, self.system, step_name, lambda app: _create(app, shared, inputs, options)
        )
        return [self._handle(id, created=started["created"]) for id in started["ids"]]

    def _shared_fields(self, call: DurableCall, options: Options, token: str) -> NewWorkflows:
        timeout_ms, deadline = options.timeout or (None, None)
        inherited = None
        if options.timeout is None and (run := call.run) and run.claim.deadline is not None:
            inherited = run.claim.deadline - run.now()  # A span, since the two clocks may differ.
        return NewWorkflows(
            name=self.name,
            queue=options.queue or self.queue,
            token=token,
            partition=options.partition,
            priority=options.priority,
            dedup_key=options.dedup_key,
            attributes=options.attributes,
            delay_ms=options.delay[0],
            delay_until=options.delay[1],
            timeout_ms=timeout_ms,
            deadline_ms=inherited,
            deadline=deadline,
            **self._names,
        )


def _new_id(call: DurableCall, token: str, index: int) -> str:
    """Returns an id that is the same in every try. From a body, it begins like a child's."""
    suffix = f"-{index}" if index else ""
    if call.run is None:
        return token + suffix
    return f"{call.run.id[:200]}-{call.id}-{token[-12:]}{suffix}"


def _create(
    app: Application, shared: NewWorkflows, inputs: dict[str, str], options: Options
) -> Started:
    """Creates the workflows, or finds the one that has the wanted id or key."""
    # An id that was made up for this call can be taken only by an earlier try of it.
    while not app.insert(shared, inputs) and (options.id or options.dedup_key):
        (id,) = inputs
        if (existing := app.find(shared, id)) is None:
            continue  # It has ended or been deleted since the insert.
        if existing.token == shared.token:
            break
        what, policy = f"The id {id!r}", options.id_reuse
        if existing.id != id:
            what = f"The dedup_key {shared.dedup_key!r} on the queue {shared.queue!r}"
            policy = options.on_duplicate
        if existing.name != shared.name or policy == "reject":
            raise WorkflowExists(
                f"{what} belongs to the DBOS application's {existing.name} workflow "
                f"{existing.id!r}, so this start of {shared.name} cannot use it."
            )
        return {"ids": [existing.id], "created": False}
    return {"ids": list(inputs), "created": True}


def remote(
    name: str,
    queue: Queue | str,
    schema: str = "dbos",
    database: str | None = None,
    *,
    class_name: str | None = None,
    config_name: str | None = None,
    app_name: str | None = None,
) -> RemoteWorkflow:
    """Returns an object that starts a DBOS application's workflow on one of its queues.

    ``database`` is the key in ``DATABASES`` of the application's system database, if that is not
    the engine's. The keyword arguments are for a workflow that is a method of a class or of a
    configured instance, and for a system database that several applications share. It makes no
    query.
    """
    System.at(schema, database)
    if (queue_name := optional_queue_name(queue)) is None:
        raise InvalidArgument("remote() needs the name of a queue that the application serves.")
    given = {"class_name": class_name, "config_name": config_name, "app_name": app_name}
    names = {key: arguments.optional_name(value, key) for key, value in given.items()}
    return RemoteWorkflow(
        arguments.name(name, "workflow name"), queue_name, schema, database, names
    )
