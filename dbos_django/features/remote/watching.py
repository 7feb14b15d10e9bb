"""Reads a DBOS application's tables on behalf of a wait, such as ``result()`` or ``select()``."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from operator import methodcaller

import orjson
from django.db import Error as DatabaseError

from ... import forks
from ...db.statements import Database, as_json
from ...db.wake_events import WakeEvent
from ...engine.durable_call import DurableCall
from ...engine.releases import WaitTarget
from ...engine.shared_poller import SharedPoller
from ...errors import SetupError, UsageError
from ...status import Status
from . import calls, sessions
from .addresses import RemoteId, System
from .sessions import Unreachable
from .tables import Answer, Question, application

#: How often the applications' tables are read while anything waits. They send no notifications
#: that would say when a workflow has ended.
POLL_SECONDS = 0.25

#: During an outage a workflow's wait goes on, as if the remote workflow were still running.
_NO_NEWS = Answer(Status.PENDING, [])


class RemoteWatch:
    """A remote watch asks a wait's questions before each probe, and keeps the answers for it."""

    #: True once a wait in this process has found nothing, until the worker's poll has seen that.
    has_new_waits = False

    def __init__(self, call: DurableCall, questions: Callable[[], Iterable[Question]]) -> None:
        self._call, self._questions = call, questions
        self.answers: dict[Question, Answer] = {}
        self.is_down = False

    async def refresh(self) -> None:
        call, self.answers, self.is_down = self._call, {}, False
        for system, questions in by_system(self._questions()).items():
            try:
                answers = await calls.read(call, system, methodcaller("ask", questions))
            except Unreachable:
                if not calls.waits_out_outages(call):
                    raise
                answers, self.is_down = [_NO_NEWS] * len(questions), True
            self.answers.update(zip(questions, answers, strict=True))

    def target(self, question: Question) -> WaitTarget:
        """Returns the wait for a question. Its target is the waiter, which must be one of ours."""
        RemoteWatch.has_new_waits = True
        id, run = question.id, self._call.run
        key = [id.system.database, id.system.schema, id.bare, *question[1:4]]
        return {"kind": "remote", "target": run.id if run else "", "key": as_json(key)}

    async def pause(self, wake_event: WakeEvent, waits: list[WaitTarget], until: float) -> None:
        for system in by_system(self.answers):
            if await self._call.offload(partial(sessions.is_in_transaction, system)):
                raise UsageError(
                    f"Waiting inside an open transaction on the database {system.database!r} would "
                    "hold its locks, and the DBOS application cannot see what it has not "
                    "committed. Wait after the commit, or pass timeout=0."
                )
        if self.is_down:  # The timeout may have passed.
            await wake_event.wait(POLL_SECONDS)
        else:
            await _poller.wait(self._call, wake_event, waits, until)


def question_of(key: str) -> Question:
    """Returns the question that ``RemoteWatch.target`` has stored in a wait's key."""
    database, schema, bare, *rest = orjson.loads(key)
    return Question(RemoteId(System.at(schema, database), bare), *rest)


def by_system(questions: Iterable[Question]) -> dict[System, list[Question]]:
    grouped = defaultdict(list)
    for question in dict.fromkeys(questions):
        grouped[question.id.system].append(question)
    return grouped


def find_ended(db: Database, system: System, questions: list[Question]) -> dict[Question, Answer]:
    """Returns the questions whose waits are over, from one query that reads no payloads."""
    ask = methodcaller("ask", questions, with_text=False)
    local = system.is_local
    answers = ask(application(db, system)) if local else sessions.run(system, ask, writes=False)
    return {q: answer for q, answer in zip(questions, answers, strict=True) if answer.ends(q)}


class _RemotePoller(SharedPoller):
    """The poller for all of a process's waits outside a body that involve a DBOS application."""

    def interval(self) -> float:
        return POLL_SECONDS

    def which_are_over(self, db: Database, waits: list[WaitTarget]) -> list[int]:
        asked = {i: question_of(w["key"]) for i, w in enumerate(waits) if w["kind"] == "remote"}
        ours = [index for index in range(len(waits)) if index not in asked]
        found = super().which_are_over(db, [waits[index] for index in ours]) if ours else []
        over: set[Question] = set()
        for system, questions in by_system(asked.values()).items():
            try:
                over.update(find_ended(db, system, questions))
            except (SetupError, DatabaseError):
                # This may be another waiter's trouble, so each is woken to meet it itself.
                over.update(questions)
        return [ours[at] for at in found] + [i for i, question in asked.items() if question in over]


_poller = _RemotePoller()
forks.on_fork(lambda: SharedPoller.__init__(_poller))
