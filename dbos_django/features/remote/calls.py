"""Starts, sends and cancels on a DBOS application, from a body, a step or anywhere else.

In the engine's database these are ordinary writes, which commit with a body's checkpoint. In
another database the write commits first and the checkpoint after it, so a crash between the two
repeats the write. Each write therefore carries a token that is the same in every try.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar
from uuid import NAMESPACE_OID, uuid5

from ... import arguments, causes
from ...db.django_connection import engine_connection, in_transaction
from ...db.statements import Database
from ...db.wake_events import WakeEvent
from ...engine import error_results, operations, suspending, thread_origins
from ...engine.durable_call import DurableCall
from ...engine.outcomes import Outcome, Outcomes
from ...engine.releases import WaitTarget
from ...engine.run_results import Blocked, WaitCondition
from ...engine.run_transactions import commit_unrecorded, look_up, outside_body
from ...engine.waiting import Wait, next_try
from ...errors import OutcomeUnknown, SetupError, UsageError
from ...serialization.plain import portable_json
from ...status import StepName
from . import sessions
from .addresses import RemoteId, System
from .sessions import Unreachable
from .tables import Application, application

logger = logging.getLogger("dbos_django")

T = TypeVar("T")

#: The pause before a step tries a call again after an outage.
_STEP_PAUSE_SECONDS = 0.5
#: The test helpers skip time, and would try for ever. They give up after this much of it.
_PATIENCE_IN_TESTS_MS = 600_000


def token_of(call: DurableCall, name: str) -> str:
    """Returns a UUID for a call. In a body, it changes only when the idempotency keys do."""
    if call.run is None:
        return arguments.new_id()
    return str(uuid5(NAMESPACE_OID, f"{call.run.claim.run_key}:{call.id}:{name}"))


async def perform(
    call: DurableCall,
    system: System,
    name: str,
    work: Callable[[Application], T],
    *,
    writes: bool = True,
) -> T:
    """Runs work that is safe to repeat. A body saves its result under ``name``."""
    if system.is_local:
        local = _in_engines_database(call, system, work)
        if writes:
            return await operations.write(call, name, local, repeatable=True)
        return await operations.read(call, name, local)
    if writes and call.scope is not None and call.scope.transactional:
        raise UsageError(
            f"The @transaction step {call.scope.name} calls {call.what}() on {system}, which "
            "cannot commit with its checkpoint. Make that call in the workflow's body."
        )
    if not waits_out_outages(call):
        return await _in_other_database(call, system, work, writes=writes)
    action = _Action(call, system, name, work, writes=writes)
    result: T = call.deliver(name, (await operations.wait(call, action, None))[0])
    return result


async def read(call: DurableCall, system: System, query: Callable[[Application], T]) -> T:
    """Runs a query on behalf of a wait, and saves nothing. It may raise ``Unreachable``."""
    if not system.is_local:
        return await _in_other_database(call, system, query, writes=False)
    local = _in_engines_database(call, system, query)
    if call.run is None:
        return await commit_unrecorded(call, local, writes=False, single=True, repeatable=True)
    await suspending.until_allowed(call)
    return await look_up(call, local)


def waits_out_outages(call: DurableCall) -> bool:
    """A view gets the error instead. So does a step under the test helpers, which would hang."""
    return call.run is not None or (call.scope is not None and thread_origins.in_worker)


def _in_engines_database(
    call: DurableCall, system: System, work: Callable[[Application], T]
) -> Callable[[Database], T]:
    def on(db: Database) -> T:
        with _blocking_if_refused(call):
            return work(application(db, system))

    return on


async def _in_other_database(
    call: DurableCall, system: System, work: Callable[[Application], T], *, writes: bool
) -> T:
    def run() -> T:
        try:
            with _blocking_if_refused(call):
                return sessions.run(system, work, writes=writes)
        except Unreachable as error:
            step = call.scope
            if step and waits_out_outages(call) and in_transaction(engine_connection()):
                # The step cannot wait inside its transaction, so it is rolled back and run again.
                raise step.run.halt(error_results.for_outage(step.run, error)) from error
            raise

    if call.run is None:
        return await call.offload(run)
    await suspending.until_allowed(call)
    return await outside_body(call, run)


@contextmanager
def _blocking_if_refused(call: DurableCall) -> Iterator[None]:
    """Blocks a workflow that meets a wrong set-up, such as a DBOS that has been upgraded first."""
    try:
        yield
    except SetupError as error:
        if call.caller is None:
            raise
        raise call.caller.halt(_blocked_by(error)) from error


def _blocked_by(error: Exception) -> Blocked:
    return Blocked(causes.Unreadable("a DBOS application's tables", str(error)))


class _Action(Wait):
    """A workflow's call to another database. It is a wait, since it waits out an outage."""

    is_down = False  # Only a timeout depends on this, and an action has none.

    def __init__(
        self,
        call: DurableCall,
        system: System,
        name: str,
        work: Callable[[Application], object],
        *,
        writes: bool,
    ) -> None:
        self.name, self.ids, self.outside = name, [], self
        self._call, self._system, self._work, self._writes = call, system, work, writes
        self._done: Outcomes = {}
        self._error_type = ""

    async def refresh(self) -> None:
        call, run = self._call, self._call.run
        try:
            value = await _in_other_database(call, self._system, self._work, writes=self._writes)
            self._done = {0: Outcome.of(value)}
        except (Unreachable, OutcomeUnknown) as error:
            self._error_type = getattr(error, "error_type", type(error).__name__)
            if not self.has_waited:
                logger.warning("%s() will be tried again. %s", call.what, error)
            is_test = not thread_origins.in_worker
            if is_test and run is not None and run.now() > self.began + _PATIENCE_IN_TESTS_MS:
                raise run.halt(_blocked_by(error)) from error
        except Exception as error:
            if run is None:
                raise
            self._done = {0: Outcome.raising(error)}

    async def pause(self, wake_event: WakeEvent, waits: list[WaitTarget], until: float) -> None:
        await wake_event.wait(_STEP_PAUSE_SECONDS)

    def probe(self, db: Database) -> Outcomes:
        return self._done

    def condition(self) -> WaitCondition:
        cause = causes.RemoteDatabase(self._system.database, self._error_type)
        if (run := self._call.run) is None:
            return WaitCondition(cause=cause)
        return WaitCondition(cause=cause, wake_at=next_try(self.began, run.now()))


async def send(
    call: DurableCall, id: RemoteId, message: object, topic: str, key: str | None
) -> bool:
    """Carries out ``send()``. ``key`` is the caller's idempotency key, in its stored form."""
    text = portable_json(message, "the message")
    message_id = f"{key or token_of(call, StepName.SEND)}::{id.bare}"
    return await perform(
        call, id.system, StepName.SEND, lambda app: app.send(id, text, topic, message_id)
    )


async def cancel(call: DurableCall, id: RemoteId, *, children: bool) -> list[str]:
    """Carries out ``cancel()``."""
    return await perform(
        call, id.system, StepName.CANCEL, lambda app: app.cancel(id, children=children)
    )
