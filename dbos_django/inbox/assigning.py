"""``assign``: a body gives a form to people, and waits for the first valid answer.

The call has one checkpoint, which is its answer or its timeout. Creating the assignment has none,
so a retry, a rewind or a fork that runs the call again asks again.
"""

import asyncio
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Never, TypeVar
from uuid import uuid4

from django.db import DatabaseError, InterfaceError
from django.db.models import Model
from django.forms import BaseForm
from django.utils.functional import Promise

from .. import arguments, causes
from ..arguments import Duration, When
from ..db.statements import Database, Statement
from ..engine import error_results, operations
from ..engine.durable_call import DurableCall, async_form, sync_form
from ..engine.histories import UnfinishedStep
from ..engine.operations import NO_DEFAULT, or_default
from ..engine.outcomes import Outcome, Outcomes
from ..engine.run_results import Interrupt, WaitCondition
from ..engine.run_transactions import (
    BodyTransaction,
    commit_with_checkpoints,
    lock_own_row,
    outside_body,
)
from ..engine.waiting import Wait
from ..errors import InvalidArgument, UsageError
from ..status import StepName
from . import forms, people, rows, titles
from .answers import Answer
from .people import To
from .rows import State

if TYPE_CHECKING:
    import typing_extensions
    from django_stubs_ext import StrOrPromise

    D = typing_extensions.TypeVar("D", default=Never)
else:
    D = TypeVar("D")


async def _assign(
    call: DurableCall,
    form: type[BaseForm],
    to: To,
    title: "StrOrPromise",
    timeout: When | None = None,
    *,
    remind_every: Duration | None = None,
    description: "StrOrPromise" = "",
    initial: Mapping[str, Any] | None = None,
    form_kwargs: Mapping[str, Any] | None = None,
    mail: bool = True,
    default: D = NO_DEFAULT,
) -> Answer | D:
    """Assigns a form to users or groups, and returns the answer of the first who sends it.

    If the timeout passes, this returns ``default`` or, without one, raises ``WaitTimeout``.
    """
    if call.run is None:
        raise UsageError(
            f"inbox.{call.what}() belongs in a workflow's body, where waiting holds nothing, not "
            f"{'in a step' if call.scope else 'outside a workflow'}."
        )
    if (outcome := (await call.replay(StepName.ASSIGN)).get(0)) is None:
        question = _Question(
            form=form,
            kwargs=dict(form_kwargs or {})
            | ({} if initial is None else {"initial": dict(initial)}),
            to=people.checked(to),
            title=titles.one_line(_text(title, "title")),
            description=_text(description, "description"),
            timeout=timeout,
            remind_every=remind_every,
            mail=arguments.flag(mail, "mail"),
        )
        outcome = await _AnswerWait(call, question).ask()
    answer: Answer | D = or_default(call, StepName.ASSIGN, outcome, default)
    if outcome.error is None:
        call.took_message()
    return answer


assign, aassign = sync_form(_assign), async_form(_assign)


def _text(value: object, what: str) -> str:
    if not isinstance(value, str | Promise):
        raise InvalidArgument(f"The {what} must be a string, not {arguments.shown(value)}.")
    return str(value)


@dataclass(kw_only=True)
class _Question:
    """The checked arguments of one call."""

    form: type[BaseForm]
    kwargs: dict[str, Any]
    to: list[Model | str]
    title: str
    description: str
    timeout: When | None
    remind_every: Duration | None
    mail: bool

    def __post_init__(self) -> None:
        forms.check(self.form, self.kwargs)
        self.path = forms.path_of(self.form)
        if not self.title:
            raise InvalidArgument("The title is empty. It is what assignees see in their list.")
        self.span, self.moment = arguments.wait_span_or_moment(self.timeout, "timeout")
        self.remind_ms = None
        if self.remind_every is not None:
            self.remind_ms = arguments.milliseconds(self.remind_every, "remind_every")
            if self.remind_ms < 1000 or not self.mail:
                raise InvalidArgument("remind_every must be a second or more, and needs mail=True.")

    def form_columns(self) -> dict[str, str]:
        details, format = forms.dump_details(self.description, self.kwargs)
        return {"form": self.path, "details": details, "format": format}


class _AnswerWait(Wait):
    """This wait ends when its assignment is answered. Until then, it starts the reminders.

    Most of its writes have no checkpoint, so they check the ownership themselves.
    """

    name = StepName.ASSIGN
    # An async body must not drop an answer for a timer that it has not yet handled.
    takes_message = True

    def __init__(self, call: DurableCall, question: _Question) -> None:
        self._call, self._run, self._question = call, call.body, question
        self.ids = [self._run.id]
        self._place = {"workflow": self._run.id, "step": call.id}
        self._due: int | None = None
        self._remind_at: int | None = None

    async def ask(self) -> Outcome:
        """Creates the assignment unless an earlier run has, and waits for the call's outcome."""
        call, run, question = self._call, self._run, self._question
        begun = run.history.unfinished.get(call.id)
        try:
            if begun is None or begun.name != self.name:
                now = run.now()
                due = question.moment if question.span is None else now + question.span
                begun = UnfinishedStep(self.name, 0, now, due)
                create = partial(self._create, begun=begun, columns=question.form_columns())
                if refusal := await commit_with_checkpoints(call, self.name, create):
                    return refusal[0]
                run.history.unfinished[call.id] = begun  # The wait takes its timeout from here.
            self._due = begun.due
            return (await operations.wait(call, self, None))[0]
        except asyncio.CancelledError:
            if run.result is None:
                with suppress(Interrupt):
                    withdraw = BodyTransaction(run, self._withdraw, repeatable=True)
                    await outside_body(call, withdraw.commit)
            raise

    def _create(self, db: Database, begun: UnfinishedStep, columns: dict[str, str]) -> Outcomes:
        run, question, id = self._run, self._question, str(uuid4())
        try:
            keys = people.resolve(question.to)
        except (DatabaseError, InterfaceError) as error:
            # The groups may be in another database, and its outage is no fault of the workflow.
            raise run.halt(error_results.for_outage(run, error)) from error
        lock_own_row(db, self._run)
        times = {"started": begun.started, "due": begun.due}
        # If a commit's answer was lost, this is a second try, and the first may have succeeded.
        if not db.run(_BEGIN, **self._place, **times, fingerprint=self._call.fingerprint()):
            return {}
        db.run(_REPLACE, **self._place)
        db.run(
            _INSERT,
            **self._place,
            **times,
            **columns,
            id=id,
            tenant=people.tenant(run.claim.context),
            title=titles.encode(question.title),
            keys=keys,
            every=question.remind_ms,
            mail=question.mail,
        )
        if forms.has_file_fields(question.form):
            db.run(rows.ADD_FOLDER, id=id, workflow=run.id)
        if question.mail:
            rows.start_mail(db, id, run.id, "assigned", keys)
        return {}

    def probe(self, db: Database) -> Outcomes:
        lock_own_row(db, self._run)
        # The messages go first. One that commits after this wakes the workflow again.
        db.run(_DROP_MESSAGES, workflow=self._run.id, topic=rows.topic(self._call.id))
        if not db.run(_HAS_BEGUN, **self._place):
            raise self._run.lose()  # A failover has lost the assignment. A replay makes it again.
        if not (found := db.run(_LOCK, **self._place)):
            return {0: Outcome.raising(UsageError("The assignment's row has been deleted."))}
        [(id, state, answer, format, path, keys, mail, every, self._remind_at)] = found
        if state == State.ANSWERED:
            return {0: Outcome(answer, None, format)}
        now = self._run.now()
        if self._due is not None and now >= self._due:
            db.run(_SET_STATE, id=id, state=State.TIMED_OUT)
            return self.timed_out()
        if path != self._question.path:  # A deploy has renamed the form, or moved it.
            db.run(_SET_FORM, id=id, **self._question.form_columns())
        kind = None
        if state == State.DORMANT:
            db.run(_SET_STATE, id=id, state=State.OPEN)
            kind = "assigned"
        if self._remind_at is not None and now >= self._remind_at:
            # Reminders that were missed while no worker ran are sent as one.
            self._remind_at += ((now - self._remind_at) // every + 1) * every
            db.run(_SET_REMINDER, id=id, at=self._remind_at)
            kind = "reminder"
        if kind and mail:
            rows.start_mail(db, id, self._run.id, kind, keys)
        return {}

    def condition(self) -> WaitCondition:
        reminds = self._remind_at is not None and self._remind_at < (self._due or math.inf)
        return WaitCondition(
            cause=causes.Person(reminds),
            waits=[{"kind": "message", "target": self._run.id, "key": rows.topic(self._call.id)}],
            wake_at=self._remind_at,
        )

    def _withdraw(self, db: Database) -> None:
        lock_own_row(db, self._run)
        db.run(_WITHDRAW, **self._place)


_HERE = "workflow_uuid = %(workflow)s::text AND function_id = %(step)s::int"

# This is the record that a suspension would write. Written now, it marks the call as begun.
_BEGIN = Statement(
    "inbox_begin",
    f"""
    WITH forgotten AS (DELETE FROM dbos_step_attempts WHERE {_HERE} AND attempt > 0)
    INSERT INTO dbos_step_attempts (
        workflow_uuid, function_id, attempt, function_name, started_at_epoch_ms, due_at_epoch_ms,
        fingerprint
    )
    VALUES (
        %(workflow)s::text, %(step)s::int, 0, '{StepName.ASSIGN}', %(started)s::bigint,
        %(due)s::bigint, %(fingerprint)s::bigint
    )
    ON CONFLICT (workflow_uuid, function_id, attempt) DO UPDATE SET
        function_name = excluded.function_name, started_at_epoch_ms = excluded.started_at_epoch_ms,
        due_at_epoch_ms = excluded.due_at_epoch_ms, fingerprint = excluded.fingerprint,
        call_id = NULL
    WHERE dbos_step_attempts.function_name <> excluded.function_name
    RETURNING true
    """,
)

_HAS_BEGUN = Statement(
    "inbox_has_begun",
    f"""
    SELECT true FROM dbos_step_attempts
    WHERE {_HERE} AND attempt = 0 AND function_name = '{StepName.ASSIGN}'
    """,
)

_REPLACE = Statement(
    "inbox_replace",
    f"""
    UPDATE dbos_inbox_assignments SET is_latest = false, state = CASE
        WHEN state IN ('{State.OPEN}', '{State.DORMANT}') THEN '{State.REPLACED}' ELSE state
    END
    WHERE {_HERE} AND is_latest
    """,
)

_INSERT = Statement(
    "inbox_insert",
    f"""
    INSERT INTO dbos_inbox_assignments (
        id, workflow_uuid, function_id, is_latest, tenant, state, title, form, details,
        details_format, assignees, reassignments, sends_mail, created_at, due_at, remind_every_ms,
        remind_at
    )
    VALUES (
        %(id)s::uuid, %(workflow)s::text, %(step)s::int, true, %(tenant)s::text, '{State.OPEN}',
        %(title)s::text, %(form)s::text, %(details)s::text, %(format)s::text, %(keys)s::jsonb, '[]',
        %(mail)s::bool, %(started)s::bigint, %(due)s::bigint, %(every)s::bigint,
        %(started)s::bigint + %(every)s::bigint
    )
    """,
)

_DROP_MESSAGES = Statement(
    "inbox_drop_messages",
    """
    DELETE FROM dbos_notifications
    WHERE destination_uuid = %(workflow)s::text AND topic = %(topic)s::text AND NOT consumed
    """,
)

_LOCK = Statement(
    "inbox_lock",
    f"""
    SELECT id::text, state, answer, answer_format, form, assignees::json, sends_mail,
        remind_every_ms, remind_at
    FROM dbos_inbox_assignments WHERE {_HERE} AND is_latest FOR NO KEY UPDATE
    """,
)

_WITHDRAW = Statement(
    "inbox_withdraw",
    f"""
    UPDATE dbos_inbox_assignments SET state = '{State.DORMANT}'
    WHERE {_HERE} AND state = '{State.OPEN}'
    """,
)


def _update(name: str, changes: str) -> Statement:
    return Statement(name, f"UPDATE dbos_inbox_assignments SET {changes} WHERE id = %(id)s::uuid")


_SET_STATE = _update("inbox_set_state", "state = %(state)s::text")
_SET_REMINDER = _update("inbox_set_reminder", "remind_at = %(at)s::bigint")
_SET_FORM = _update(
    "inbox_set_form",
    "form = %(form)s::text, details = %(details)s::text, details_format = %(format)s::text",
)
