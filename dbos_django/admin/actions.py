"""Defines ``Action``, the base class of every change that can be made in the admin.

An action needs a permission, shows a confirmation page, and writes to the admin's log in the same
transaction as the change.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from django import forms
from django.contrib import messages
from django.contrib.admin import helpers
from django.contrib.admin.models import CHANGE, LogEntry
from django.db.models import Model
from django.http import HttpRequest, HttpResponse

from ..errors import WorkflowError
from ..formatting import counted
from ..inspection import clock
from . import once
from .base import ConsoleAdmin

M = TypeVar("M", bound=Model)

#: How many of the chosen objects a confirmation page names.
SAMPLE_SIZE = 20


class ReasonForm(forms.Form):
    """This is the base form of a confirmation page. It asks for the reason for the change."""

    reason = forms.CharField(
        required=False, max_length=1000, help_text="Optional. It is kept in the history."
    )
    # "Select all" is evaluated again when the user confirms. These two fields keep the action from
    # covering more objects than the confirmation page showed.
    as_of = forms.IntegerField(
        required=False, min_value=0, max_value=2**62, widget=forms.HiddenInput
    )
    shown = forms.IntegerField(required=False, widget=forms.HiddenInput)


@dataclass
class ActionResult:
    """An action returns this to say what it changed."""

    message: str
    #: The text of each admin log entry, by the primary key of the object that changed.
    log_entries: dict[str, str]
    #: The page to redirect to. None returns to the page that the user came from.
    url: str | None = None


def _field_order(field: forms.BoundField) -> tuple[bool, bool]:
    """Sorts checkboxes after the other fields, and the reason last."""
    return field.name == "reason", field.widget_type == "checkbox"


class Action(Generic[M]):
    """An action handles one request to change objects, from a button or from a list's action menu.

    A subclass sets the class attributes and implements ``apply``. ``chosen`` holds the objects that
    the user picked, and ``targets`` those of them that the action applies to.
    """

    name: ClassVar[str]
    label: ClassVar[str]
    #: The button's text, if it differs from the label.
    button: ClassVar[str] = ""
    #: The permission that it needs, without the app label.
    codename: ClassVar[str]
    #: What will happen, for the confirmation page.
    effect: ClassVar[str] = ""
    #: Why some of the chosen objects are left out.
    exclusion: ClassVar[str] = ""
    dangerous: ClassVar[bool] = False
    form_class: ClassVar[type[ReasonForm]] = ReasonForm
    preview_template: ClassVar[str | None] = None
    #: True if the preview changes with the form, which then gets an "Update" button.
    preview_uses_form: ClassVar[bool] = False
    log_flag: ClassVar[int] = CHANGE
    do_not_call_in_templates = True

    def __init__(self, admin: ConsoleAdmin, request: HttpRequest, chosen: list[M]) -> None:
        self.admin, self.request, self.chosen = admin, request, chosen
        self.targets = [obj for obj in chosen if self.applies(obj)]
        self.ids = [str(obj.pk) for obj in self.targets]

    @classmethod
    def applies(cls, obj: M) -> bool:
        """Returns whether the action can change this object."""
        return True

    @classmethod
    def offered(cls, obj: M) -> bool:
        """Returns whether the object's page shows a button for the action."""
        return cls.applies(obj)

    @classmethod
    def permitted(cls, admin: ConsoleAdmin, request: HttpRequest, obj: M) -> bool:
        """Asks the model admin's ``has_<name>_permission``, which a project may override."""
        return bool(getattr(admin, f"has_{cls.name}_permission")(request, obj))

    def initial(self) -> dict[str, Any]:
        return {}

    def form(self, data: Any = None, initial: Any = None) -> ReasonForm:
        return self.form_class(data, initial=initial)

    def preview(self, data: dict[str, Any]) -> dict[str, Any]:
        """Returns the context for ``preview_template``, given the valid fields of the form."""
        return {}

    def apply(self, data: dict[str, Any]) -> ActionResult:
        """Makes the change. It runs in a transaction, and runs again if that is retried."""
        raise NotImplementedError

    def result(self, past_tense: str, ids: list[str] | None = None, note: str = "") -> ActionResult:
        """Builds a message and log entries from a word such as "Cancelled"."""
        ids = self.ids if ids is None else ids
        return ActionResult(
            f"{past_tense} {self._describe(ids)}{note}.", dict.fromkeys(ids, f"{past_tense}{note}.")
        )

    def _describe(self, ids: list[str]) -> str:
        noun = str(self.admin.opts.verbose_name)
        return f"the {noun} “{ids[0]}”" if len(ids) == 1 else counted(len(ids), noun)

    def respond(self, back: str) -> HttpResponse:
        """Shows the confirmation page or, once the user has confirmed, makes the change."""
        posted = self.request.POST
        if posted.get("post") != "yes":
            return self._confirmation_page(self.form(self.initial()), back, first=True)
        form = self.form(posted)
        if not form.is_valid() or "_preview" in posted or not self.targets:
            return self._confirmation_page(form, back)
        if (shown := form.cleaned_data["shown"]) is not None and len(self.targets) > shown:
            form.add_error(None, "More match now than you were shown. Look again, then confirm.")
            return self._confirmation_page(form, back)
        try:
            response = once.commit(self.request, lambda: self._commit(form.cleaned_data, back))
        except WorkflowError as error:
            form.add_error(None, str(error))
            return self._confirmation_page(form, back)
        if left_out := self._left_out():
            messages.warning(self.request, left_out)
        return response

    def _commit(self, data: dict[str, Any], back: str) -> once.Answer:
        result = self.apply(data)
        reason = f" Reason: {data['reason']}" if data["reason"] else ""
        content_type = self.admin.content_type()
        log_entries = [
            LogEntry(
                user_id=self.request.user.pk,
                content_type_id=content_type.pk,
                object_id=id,
                object_repr=id[:200],
                action_flag=self.log_flag,
                change_message=text + reason,
            )
            for id, text in result.log_entries.items()
        ]
        LogEntry.objects.bulk_create(log_entries, batch_size=2000)
        return once.Answer(result.message, result.url or back)

    def _left_out(self) -> str:
        ids = [str(obj.pk) for obj in self.chosen if not self.applies(obj)]
        return f"This leaves out {self._describe(ids)}. {self.exclusion}" if ids else ""

    def _confirmation_page(self, form: ReasonForm, back: str, first: bool = False) -> HttpResponse:
        form.is_valid()
        data, problems = form.cleaned_data, list(form.non_field_errors())
        if first:
            # Use an unbound form, so that required fields show no errors on the first visit.
            form = self.form(initial={key: form.data.get(key) for key in form.fields})
        try:
            preview = self.preview(data) if self.targets else {}
        except WorkflowError as error:
            preview, problems = {}, list(dict.fromkeys([*problems, str(error)]))
        hidden_values = [
            (key, value)
            for key in ("action", "select_across", helpers.ACTION_CHECKBOX_NAME)
            for value in self.request.POST.getlist(key)
        ]
        hidden_values += [("as_of", str(data.get("as_of") or clock.now()))]
        hidden_values += [("shown", str(len(self.targets))), ("post", "yes")]
        hidden_values += [(once.FIELD, once.token(self.request))]
        hidden_values += preview.get("hidden_values", [])
        fields = sorted(form.visible_fields(), key=_field_order)
        context = {
            "title": f"{self.label} {self._describe(self.ids)}?" if self.ids else "Nothing to do",
            "action": self,
            "fields": fields,
            "hidden": [f for f in form.hidden_fields() if f.name not in dict(hidden_values)],
            "problems": problems,
            "preview": preview,
            "sample": [self.admin.summary(obj) for obj in self.targets[:SAMPLE_SIZE]],
            "unnamed": max(len(self.targets) - SAMPLE_SIZE, 0),
            "left_out": self._left_out(),
            "hidden_values": hidden_values,
            "back": back,
        }
        return self.admin.page(self.request, "confirm.html", context)


class PauseOrResume(Action[Any]):
    """This action calls a pause or resume function for each queue or schedule."""

    call: ClassVar[Callable[[str], object]]

    def apply(self, data: dict[str, Any]) -> ActionResult:
        for name in self.ids:
            type(self).call(name)
        return self.result(f"{self.label}d")


class PauseAction(PauseOrResume):
    """This is the base class for pausing queues and schedules."""

    name, label, exclusion = "pause", "Pause", "What is already paused cannot be paused again."

    @classmethod
    def applies(cls, obj: Any) -> bool:
        return not obj.paused


class ResumeAction(PauseOrResume):
    """This is the base class for resuming queues and schedules."""

    name, label, exclusion = "resume", "Resume", "What is not paused cannot be resumed."

    @classmethod
    def applies(cls, obj: Any) -> bool:
        return bool(obj.paused)
