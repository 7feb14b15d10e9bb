"""Describes a position in words, and lets the workflow list show the workflows that stand there."""

import json
from typing import Any

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from .. import causes
from ..inspection import positions
from ..inspection.positions import Position
from ..models import WorkflowStatus
from ..serialization.text import is_clean
from ..status import Reason, Status, StepName
from . import display, step_words

#: The built-in call that waits for each kind of cause.
_CALLS = {
    causes.Message.code: StepName.RECV,
    causes.Several.code: StepName.SELECT,
    causes.Timer.code: StepName.SLEEP,
    causes.Results.code: StepName.RESULT,
    causes.Event.code: StepName.GET_EVENT,
    causes.StreamValue.code: StepName.READ_STREAM,
    causes.MapItems.code: StepName.MAP,
    causes.Answer.code: StepName.ASK,
    causes.Person.code: StepName.ASSIGN,
}


def badge(position: Position) -> display.Badge:
    if position.state == positions.BLOCKED:
        return display.badge(WorkflowStatus(status=Status.SUSPENDED, reason=Reason.BLOCKED))
    return display.badge(WorkflowStatus(status=position.state))


def waits_for(position: Position) -> str:
    step = step_words.bold(position.subject)
    if position.wait == causes.NextAttempt.code:
        return step_words.sentence(_("Waiting to try the step %(step)s again"), step=step)
    if position.wait == causes.QueuedStep.code:
        return step_words.sentence(_("Waiting for the step %(step)s, on its queue"), step=step)
    if call := _CALLS.get(position.wait):
        return step_words.title(call, position.subject or None, waiting=True)
    return ""


def place(position: Position) -> SafeString:
    if not position.after:
        return step_words.sentence(_("Before its first step"))
    return step_words.sentence(_("After %(step)s"), step=step_words.bold(position.after))


def query(name: str, position: Position) -> dict[str, str]:
    """Returns the list's filters for these workflows. The status lets it use an index."""
    return {"name": name, "status": position.state, "at": json.dumps(position, ensure_ascii=False)}


class PositionFilter(admin.SimpleListFilter):
    """This filter is set by the links on a function's page, and shows only while it is set."""

    title, parameter_name = gettext_lazy("position"), "at"

    def _position(self) -> Position | None:
        if not (value := self.value()):
            return None
        try:
            position = Position(*json.loads(value))
        except (ValueError, TypeError, RecursionError):
            raise IncorrectLookupParameters from None
        if not all(isinstance(field, str) and is_clean(field) for field in position):
            raise IncorrectLookupParameters
        return position

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        if (position := self._position()) is None:
            return []
        parts = filter(None, [place(position), waits_for(position)])
        return [(self.value() or "", format_html_join(" · ", "{}", ([part] for part in parts)))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        position = self._position()
        return positions.standing_at(queryset, position) if position else queryset
