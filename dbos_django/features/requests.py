"""Requests: ``ask`` sends a message to a workflow, and waits for the workflow's answer.

The body receives a request with ``recv`` or ``select``, and calls its ``reply`` or ``reject``.
``request_rows`` has the SQL, and explains the states that a request goes through.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any, Generic, TypeVar

from .. import arguments, causes, errors, serialization
from ..arguments import Id, Key, When
from ..db.django_connection import engine_connection, in_test_case, in_transaction
from ..db.statements import Database
from ..engine import operations
from ..engine.durable_call import DurableCall, async_form, async_method, sync_form, sync_method
from ..engine.outcomes import Outcome, Outcomes
from ..engine.run_results import WaitCondition
from ..engine.run_transactions import commit_with_checkpoints, lock_own_row
from ..engine.waiting import Wait
from ..errors import InvalidArgument, OutcomeUnknown, WaitTimeout
from ..serialization.classes import stored_in
from ..status import LIVE, RequestState, StepName
from . import request_rows, results
from .messages.sending import stored_key
from .messages.topics import Topic
from .request_rows import Question

# M is the type of a request's value, and R is the type of its answer.
M = TypeVar("M")
R = TypeVar("R")


# Receiving and answering


@stored_in("dbos_django.calls.requests")
@dataclass(frozen=True)
class ReceivedRequest(Generic[M, R]):
    """A request that a workflow has taken. It can be stored, and so passed on to be answered."""

    value: M
    #: The workflow that took it, and the id of its row. A message from ``send`` has no such id,
    #: because nobody waits for its answer.
    workflow_id: str
    id: str | None

    async def _reply(self, call: DurableCall, value: R) -> bool:
        """Makes ``ask`` return the value. Only the first answer counts, and returns True."""
        (text, format), _ = serialization.round_trip(value)
        return await self._answer(call, StepName.REPLY, Outcome(text, None, format))

    async def _reject(self, call: DurableCall, error: Exception) -> bool:
        """Makes ``ask`` raise the exception. Only the first answer counts, and returns True."""
        if not isinstance(error, Exception):
            raise InvalidArgument(
                f"reject() takes an exception, as in reject(ValueError(...)), not {error!r:.80}."
            )
        if isinstance(error, WaitTimeout | OutcomeUnknown):
            # The caller would take these for news of its own request, and might repeat it.
            error = errors.RemoteError(f"{type(error).__name__}: {error}")
        return await self._answer(call, StepName.REJECT, Outcome.raising(error, builtin=False))

    async def _answer(self, call: DurableCall, name: str, answer: Outcome) -> bool:
        # As for an event, the workflow's row is not locked for a transaction that may last.
        locks_row = call.run is not None and call.run.id == self.workflow_id

        def save(db: Database) -> bool:
            return self.id is not None and request_rows.save_answer(
                db, self.workflow_id, self.id, answer, locks_row=locks_row
            )

        return await operations.write(call, name, save, single=True, repeatable=True)

    reply, areply = sync_method(_reply), async_method(_reply)
    reject, areject = sync_method(_reject), async_method(_reject)


@stored_in("dbos_django.calls.requests")
@dataclass(frozen=True)
class Request(Topic[ReceivedRequest[M, R]], Generic[M, R]):
    """A topic whose messages get an answer, as in ``Request[str, Decimal]("upgrade")``."""

    def unpack(self, message: Any, workflow_id: str) -> ReceivedRequest[M, R]:
        if not isinstance(message, Question):
            return ReceivedRequest(message, workflow_id, None)
        # The workflow's id is not stored in the question, so a fork answers its own copy.
        row = request_rows.row_id(workflow_id, message.key, keyed=message.keyed)
        return ReceivedRequest(message.value, workflow_id, row)


# Asking


#: Runs workflows in the calling thread, if the test helpers stand in for the workers. It takes the
#: asked workflow's id, a function that says when to stop, and the timeout in milliseconds. It
#: returns whether it ran them. The app sets this, because the helpers are in a higher layer.
run_in_test: Callable[[str, Callable[[Database], bool], int | None], bool] | None = None


async def _ask(
    call: DurableCall,
    id: Id,
    message: M,
    request: Request[M, R],
    timeout: When | None = None,
    idempotency_key: Key | None = None,
) -> R:
    """Sends a request to a workflow, and returns its reply or raises its rejection.

    ``WaitTimeout`` means that the workflow has not taken the request, and never will.
    ``OutcomeUnknown`` means that it has, but has not answered. Ask again with the same
    ``idempotency_key`` to get that answer.
    """
    if not isinstance(request, Request):
        raise InvalidArgument(
            f"ask() takes a dbos.Request as its third argument, not {request!r:.80}. Declare one, "
            "as in dbos.Request[str, int]('name'), and receive it with dbos.recv()."
        )
    answer = _AnswerWait(call, arguments.workflow_id(id), request.name, idempotency_key)
    span, moment = arguments.wait_span_or_moment(timeout, "timeout")
    if call.run is None:
        await call.offload(_refuse_open_transaction)
        send = answer.prepare(message, span, moment)
        await operations.write(call, answer.name, send, single=True, repeatable=True)
        if moment is not None:
            span = moment - round(time.time() * 1000)
        if run_in_test is not None:
            has_run = await call.offload(partial(run_in_test, answer.id, answer.is_over, span))
            timeout = 0 if has_run else timeout
    elif call.unrecorded(answer.name) and not _has_begun_waiting(call):
        # Sending has no checkpoint of its own, so that retrying a failed ask sends it again. A
        # replay may repeat it, and its key makes that harmless.
        send = answer.prepare(message, span, moment)
        if refusal := await commit_with_checkpoints(call, answer.name, send):
            call.deliver(answer.name, refusal[0])
    value: R = call.deliver(answer.name, (await operations.wait(call, answer, timeout))[0])
    return value


def _has_begun_waiting(call: DurableCall) -> bool:
    """Returns whether an earlier run was suspended in this call, and so has sent the request."""
    earlier = call.body.history.unfinished.get(call.id)
    return earlier is not None and earlier.name == StepName.ASK


def _refuse_open_transaction() -> None:
    connection = engine_connection()
    if in_transaction(connection) and not in_test_case(connection):
        raise errors.UsageError(
            "ask() is called inside an open transaction, so no worker could see the request "
            "before the wait for its answer had ended. Nothing was sent. Ask after the commit: "
            "under ATOMIC_REQUESTS in a view marked non_atomic_requests, and from a @step instead "
            "of a @transaction step."
        )


class _AnswerWait(Wait):
    """This wait ends when the request is answered or withdrawn, or its workflow has ended."""

    name = StepName.ASK

    def __init__(self, call: DurableCall, id: str, topic: str, key: Key | None) -> None:
        self.id, self.ids = id, [id]
        self._call, self._topic = call, topic
        key = stored_key(key)
        self._keyed = key is not None
        if key is None and call.run is not None:
            # It is the same in each replay, like a step's idempotency key.
            key = sha256(f"{call.run.claim.run_key}:{call.id}:{id}".encode()).hexdigest()[:32]
        self._key = key or arguments.new_id()
        self._row = request_rows.row_id(id, self._key, keyed=self._keyed)
        #: True if the workflow had ended, so that the request was never stored.
        self._was_too_late = False

    def prepare(
        self, message: object, span: int | None, moment: int | None
    ) -> Callable[[Database], Outcomes]:
        """Serializes the request, and returns the work that stores it."""
        call, id = self._call, self.id
        payload, _ = serialization.round_trip(Question(message, self._key, self._keyed))

        def send(db: Database) -> Outcomes:
            if call.caller is not None:
                if call.caller.id == id:
                    raise errors.SelfTarget(f"The workflow {id!r} cannot ask itself.")
                live = [result for result in results.read_results(db, [id]) if result.live]
                results.check_awaitable(db, call, live)
            request = {"row": self._row, "topic": self._topic, "span": span, "moment": moment}
            is_live, fits = request_rows.open_request(db, id, **request, **payload._asdict())
            if is_live is None:
                raise errors.not_found(id)
            if not fits:
                raise InvalidArgument(
                    f"The workflow {id!r} has already got a message with this idempotency key, "
                    f"which was not a request {self._topic!r}. Use another key."
                )
            # With no checkpoint to save, nothing else checks that the run still owns its workflow.
            if call.run is not None:
                lock_own_row(db, call.run)
            self._was_too_late = not is_live
            return {}

        return send

    def is_over(self, db: Database) -> bool:
        return bool(self.probe(db))

    def probe(self, db: Database) -> Outcomes:
        self._db = db
        return self._collect(give_up=False)

    def timed_out(self) -> Outcomes:
        return self._collect(give_up=True)

    def condition(self) -> WaitCondition:
        return WaitCondition(
            cause=causes.Answer(self.id, self._topic),
            waits=[{"kind": "answer", "target": self.id, "key": self._row}],
        )

    def _collect(self, *, give_up: bool) -> Outcomes:
        status, state, answer, format = request_rows.collect(
            self._db,
            self.id,
            self._row,
            give_up=give_up,
            keep=request_rows.KEEP_FOR_REPEATS_MS if self._keyed else 0,
            may_return=self._keyed or self._call.run is not None,
        )
        what = f"The answer of {self.id!r}"
        if state == RequestState.REPLIED:
            return {0: Outcome(answer, None, format).unless_redacted(what)}
        if state == RequestState.REJECTED:
            return {0: Outcome(None, answer, format).unless_redacted(what)}
        if state in (RequestState.OPEN, RequestState.TAKEN) and status in LIVE and not give_up:
            return {}
        return {0: Outcome.raising(self._why_unanswered(status, state))}

    def _why_unanswered(self, status: str | None, state: str | None) -> Exception:
        workflow, request = f"The workflow {self.id!r}", f"the request {self._topic!r}"
        if status is None:
            return errors.not_found(self.id)
        if state == RequestState.WITHDRAWN and status in LIVE:
            return WaitTimeout(f"{workflow} did not take {request} in time, so it was withdrawn.")
        if state == RequestState.WITHDRAWN or (state is None and self._was_too_late):
            return errors.WorkflowEnded(f"{workflow} ended as {status} without taking {request}.")
        if state in (RequestState.FORGOTTEN, None):
            return OutcomeUnknown(f"{workflow} no longer has its answer to {request}.")
        if status not in LIVE:
            return OutcomeUnknown(f"{workflow} took {request}, and ended as {status} unanswered.")
        return OutcomeUnknown(
            f"{workflow} has taken {request}, but did not answer in time. "
            + (
                "Ask again with the same idempotency_key to get the answer."
                if self._keyed
                else "With an idempotency_key, you could ask again for the answer."
            )
        )


ask, aask = sync_form(_ask), async_form(_ask)
