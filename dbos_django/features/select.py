"""``select``: waits for several things at once, and returns whichever happens first.

It can wait for workflows, messages, timers and, in an async workflow, steps. The winner is saved as
a checkpoint, so every replay takes the same branch.
"""

from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from .. import arguments, causes
from ..arguments import When
from ..db.statements import Database
from ..engine import operations, suspending
from ..engine.durable_call import DurableCall, Work, async_form, sync_form
from ..engine.fingerprints import fingerprint
from ..engine.outcomes import Outcome, Outcomes
from ..engine.pending_calls import PendingCall
from ..engine.run_results import WaitCondition
from ..engine.waiting import Wait
from ..errors import InvalidArgument
from ..serialization.classes import stored_in
from ..status import StepName
from .handles import Handle
from .messages.receiving import Mailbox
from .messages.topics import Topic, topic_name
from .remote.addresses import id_of
from .requests import Request
from .results import ResultReader, check_awaitable


@stored_in("dbos_django.calls.races")
@dataclass(frozen=True)
class MessageArrival:
    """A message arrival, made by ``message()``, tells ``select`` to wait on a topic."""

    topic: str

    def unpack(self, message: Any, workflow_id: str) -> Any:
        return Topic(self.topic).unpack(message, workflow_id)


@stored_in("dbos_django.calls.races")
@dataclass(frozen=True)
class RequestArrival(MessageArrival):
    """A request arrival is what ``message()`` makes for a ``Request``."""

    def unpack(self, message: Any, workflow_id: str) -> Any:
        return Request(self.topic).unpack(message, workflow_id)


@stored_in("dbos_django.calls.races")
@dataclass(frozen=True)
class Timer:
    """A timer, made by ``timer()``, tells ``select`` to wait for a duration or a moment."""

    #: One of the two is set. Both are in milliseconds.
    span: int | None
    moment: int | None


Waitable: TypeAlias = Handle[Any] | Topic[Any] | MessageArrival | Timer | Coroutine[Any, Any, Any]


def message(topic: Topic[Any] | str | None = None) -> MessageArrival:
    """Makes ``select`` wait for a message on a topic. The message is consumed only if it wins."""
    return (RequestArrival if isinstance(topic, Request) else MessageArrival)(topic_name(topic))


def timer(duration: When) -> Timer:
    """Makes ``select`` wait for a duration from its start, or a datetime. The value is None."""
    if duration is None:
        raise InvalidArgument("duration must be seconds or a timedelta, not None.")
    return Timer(*arguments.wait_span_or_moment(duration, "duration"))


def _select(call: DurableCall, *waitables: Waitable) -> Work[tuple[int, Any]]:
    """Waits for the first of several things, and returns its index and its value.

    It takes handles, ``message()`` and ``timer()`` and, in an async workflow, calls of steps. If
    the winner failed, its error is raised, with the index as ``select_index``. Steps that lose are
    cancelled, while workflows that lose keep running. A ``Topic`` or a ``Request`` is short for
    ``message()`` of it.
    """
    waitables = tuple(message(w) if isinstance(w, Topic) else w for w in waitables)
    concurrent = call.body.concurrent
    steps: dict[int, PendingCall] = {}
    for index, waitable in enumerate(waitables):
        step = concurrent.find(waitable) if concurrent else None
        if step is not None and step.is_step:
            steps[index] = step
        elif not isinstance(waitable, Handle | MessageArrival | Timer):
            raise InvalidArgument(
                f"select() cannot wait for {step.what if step else type(waitable).__name__}. It "
                "takes handles, dbos.message(), dbos.timer() and, as aselect(), step calls."
            )
    if not waitables:
        raise InvalidArgument("select() needs something to wait for.")
    # A replay does not compare the timers: like any timeout, a deploy may change them.
    call.fingerprints = [fingerprint(*(None if isinstance(w, Timer) else w for w in waitables))]
    if concurrent is not None and steps:
        concurrent.scheduled()
        for step in steps.values():
            step.awaitable.close()  # This call runs the step, and the body does not await it.
    return _race(call, waitables, steps)


async def _race(
    call: DurableCall, waitables: tuple[Waitable, ...], steps: dict[int, PendingCall]
) -> tuple[int, Any]:
    """Starts the steps, waits for a winner, and cancels the steps that lost."""
    run, race = call.body, _SelectWait(call, waitables)
    wake_event = race.wake_event = call.wake_event()
    winner = None

    def finish(index: int) -> None:
        race.finished[index] = run.now()
        if waiting := run.waiting.get(call.id):
            waiting[0].wake_at = run.now()  # Nothing in the database would wake it.
        wake_event.set()

    def start(index: int) -> None:
        assert run.scheduler is not None
        run.scheduler.start_beside(steps[index], partial(finish, index))

    try:
        # Once a winner is saved, a replay must not start the losing steps again.
        if call.unrecorded(race.name):
            for index in steps:
                start(index)
        with ExitStack() as stack:
            for mailbox in race.mailboxes.values():
                stack.enter_context(mailbox.in_line())
            outcome = (await operations.wait(call, race, None))[0]
        ids = [id_of(each) if isinstance(each, Handle) else None for each in waitables]
        failed = ids.index(outcome.child) if outcome.child and outcome.child in ids else None
        with _naming_failure(failed, f"the workflow {outcome.child!r}"):
            winner, value = call.deliver(race.name, outcome)
    finally:
        # If the run is ending, nothing has won, and the steps may still save their checkpoints.
        for index, step in steps.items():
            if index != winner and run.result is None:
                step.stop(abort=True)
    if (won := steps.get(winner)) is not None:
        # The checkpoint of select holds only a winning step's index. The step saves its own value.
        with _naming_failure(winner, f"the step {won.what}"):
            if not won.is_started and won.id in run.history.steps:
                return winner, await won.work
            if not won.is_started:  # It had failed, and the workflow has been retried.
                start(winner)
            while not won.is_done:
                condition = WaitCondition(cause=causes.RunningStep())
                await suspending.pause(call, condition, wake_event, 0)
            if won.error is not None:
                raise won.error
        value = won.value
    elif isinstance(arrival := waitables[winner], MessageArrival):
        call.took_message()
        value = arrival.unpack(value, run.id)
    return winner, value


@contextmanager
def _naming_failure(index: int | None, what: str) -> Iterator[None]:
    """Makes the error of a winner that has failed say which one it was."""
    try:
        yield
    except Exception as error:
        if index is not None:
            # The exception may be a frozen dataclass, on which add_note() fails.
            note = f"select() got this error from {what}, at index {index}."
            notes = [*getattr(error, "__notes__", ()), note]
            vars(error).update(select_index=index, __notes__=notes)
        raise


class _SelectWait(Wait):
    """This wait ends when any of the things given to ``select`` is ready."""

    name = StepName.SELECT

    def __init__(self, call: DurableCall, waitables: tuple[Waitable, ...]) -> None:
        self._call, self._run = call, call.body
        indexed = list(enumerate(waitables))
        self._handles = {i: id_of(w) for i, w in indexed if isinstance(w, Handle)}
        self._reader = ResultReader(call, self._handles.values)
        self.outside = self._reader.watch
        self._timers = {i: w for i, w in indexed if isinstance(w, Timer)}
        topics = {w.topic: i for i, w in reversed(indexed) if isinstance(w, MessageArrival)}
        self.mailboxes = {i: Mailbox(call, topic) for topic, i in topics.items()}
        self.takes_message = bool(self.mailboxes)
        #: The time at which each finished step ended, by its index.
        self.finished: dict[int, int] = {}
        self.ids = [self._run.id, *self._handles.values()]

    def _due(self) -> dict[int, int]:
        """Returns when each timer fires, by its index."""
        return {
            index: self.began + timer.span if timer.span is not None else timer.moment or 0
            for index, timer in self._timers.items()
        }

    def probe(self, db: Database) -> Outcomes:
        """Picks the winner, if anything is ready.

        If several are, the one that became ready first wins. The result therefore does not depend
        on how long the workflow waited for a worker.
        """
        if any(mailbox.is_contested(db) for mailbox in self.mailboxes.values()):
            return {}
        now = self._run.now()
        ready = {
            index: due for index, due in self._due().items() if due <= now
        } | self.finished.copy()
        for index, mailbox in self.mailboxes.items():
            if (arrival := mailbox.arrival(db)) is not None:
                ready[index] = arrival
        found = self._reader.read(db, list(self._handles.values())) if self._handles else []
        workflows = dict(zip(self._handles, found, strict=True))
        ready |= {i: s.ended_at or now for i, s in workflows.items() if not s.live}
        if not ready:
            check_awaitable(db, self._call, found)
            return {}
        winner = min(ready, key=lambda index: (ready[index], index))
        outcome: Outcome | None = Outcome()
        if winner in workflows:
            outcome = workflows[winner].outcome()
        elif winner in self.mailboxes:
            outcome = self.mailboxes[winner].take(db)
        if outcome is None:
            return {}
        if outcome.error is not None:
            return {0: outcome}
        return {0: Outcome.of([winner, self._call.decode(outcome)], outcome.child)}

    def condition(self) -> WaitCondition:
        parts: list[causes.Cause] = [mailbox.cause for mailbox in reversed(self.mailboxes.values())]
        if ids := list(dict.fromkeys(self._handles.values())):
            parts.append(causes.Results(ids[0], len(ids), needs_all=False))
        parts = parts or [causes.Timer() if self._timers else causes.RunningStep()]
        condition = WaitCondition(
            cause=parts[0] if len(parts) == 1 else causes.Several(tuple(parts), needs_all=False),
            waits=[mailbox.wait for mailbox in self.mailboxes.values()],
            wake_at=min([*self._due().values(), *self.finished.values()], default=None),
        )
        condition.waits += [self._reader.target(id) for id in ids]
        return condition


select, aselect = sync_form(_select), async_form(_select)
