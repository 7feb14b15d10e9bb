"""What every change has: a permission, a confirmation page, and a log entry in its transaction."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from django import forms
from django.contrib import messages
from django.contrib.admin import helpers
from django.contrib.admin.models import CHANGE, LogEntry
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from ..errors import WorkflowError
from ..features.atomic import run_atomically
from ..formatting import counted
from ..inspection import clock
from .base import ConsoleAdmin

M = TypeVar("M", bound=Model)

#: How many of the chosen objects a confirmation page names.
SAMPLE = 20


class ReasonForm(forms.Form):
    reason = forms.CharField(
        required=False, max_length=1000, help_text="Optional. It is kept in the history."
    )
    # "All that match" is looked up again at the confirmation. These hold it to what was shown.
    as_of = forms.IntegerField(
        required=False, min_value=0, max_value=2**62, widget=forms.HiddenInput
    )
    shown = forms.IntegerField(required=False, widget=forms.HiddenInput)


@dataclass
class ActionResult:
    message: str
    #: The log's entries, by the key of the object that changed.
    entries: dict[str, str]
    #: Where to go next, if not back.
    url: str | None = None


def _place(field: forms.BoundField) -> tuple[bool, bool]:
    return field.name == "reason", field.widget_type == "checkbox"


class Action(Generic[M]):
    """One request for a change. A button and a bulk action both come here."""

    name: ClassVar[str]
    label: ClassVar[str]
    #: The button's text, if the label does not stand alone.
    button: ClassVar[str] = ""
    codename: ClassVar[str]
    #: What will happen, for the confirmation page.
    effect: ClassVar[str] = ""
    #: Why some of the chosen objects are left out.
    exclusion: ClassVar[str] = ""
    dangerous: ClassVar[bool] = False
    form_class: ClassVar[type[ReasonForm]] = ReasonForm
    preview_template: ClassVar[str | None] = None
    #: The preview depends on what the form says.
    previews_form: ClassVar[bool] = False
    log_flag: ClassVar[int] = CHANGE
    do_not_call_in_templates = True

    def __init__(self, admin: ConsoleAdmin, request: HttpRequest, chosen: list[M]) -> None:
        self.admin, self.request, self.chosen = admin, request, chosen
        self.targets = [obj for obj in chosen if self.applies(obj)]
        self.ids = [str(obj.pk) for obj in self.targets]

    @classmethod
    def applies(cls, obj: M) -> bool:
        return True

    @classmethod
    def offered(cls, obj: M) -> bool:
        """Whether the object's page has a button for it."""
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
        return {}

    def apply(self, data: dict[str, Any]) -> ActionResult:
        """Runs inside the transaction, and again if that is retried."""
        raise NotImplementedError

    def done(self, past: str, ids: list[str] | None = None, note: str = "") -> ActionResult:
        ids = self.ids if ids is None else ids
        return ActionResult(
            f"{past} {self._name(ids)}{note}.", dict.fromkeys(ids, f"{past}{note}.")
        )

    def _name(self, ids: list[str]) -> str:
        noun = str(self.admin.opts.verbose_name)
        return f"the {noun} “{ids[0]}”" if len(ids) == 1 else counted(len(ids), noun)

    def respond(self, back: str) -> HttpResponse:
        posted = self.request.POST
        if posted.get("post") != "yes":
            return self._ask(self.form(self.initial()), back, first=True)
        form = self.form(posted)
        if not form.is_valid() or "_preview" in posted or not self.targets:
            return self._ask(form, back)
        if (shown := form.cleaned_data["shown"]) is not None and len(self.targets) > shown:
            form.add_error(None, "More match now than you were shown. Look again, then confirm.")
            return self._ask(form, back)
        try:
            done = run_atomically(lambda: self._commit(form.cleaned_data))
        except WorkflowError as error:
            form.add_error(None, str(error))
            return self._ask(form, back)
        messages.success(self.request, done.message)
        if left_out := self._left_out():
            messages.warning(self.request, left_out)
        return HttpResponseRedirect(done.url or back)

    def _commit(self, data: dict[str, Any]) -> ActionResult:
        done = self.apply(data)
        reason = f" Reason: {data['reason']}" if data["reason"] else ""
        content_type = self.admin.content_type()
        entries = [
            LogEntry(
                user_id=self.request.user.pk,
                content_type_id=content_type.pk,
                object_id=id,
                object_repr=id[:200],
                action_flag=self.log_flag,
                change_message=text + reason,
            )
            for id, text in done.entries.items()
        ]
        LogEntry.objects.bulk_create(entries, batch_size=2000)
        return done

    def _left_out(self) -> str:
        ids = [str(obj.pk) for obj in self.chosen if not self.applies(obj)]
        return f"This leaves out {self._name(ids)}. {self.exclusion}" if ids else ""

    def _ask(self, form: ReasonForm, back: str, first: bool = False) -> HttpResponse:
        form.is_valid()
        data, problems = form.cleaned_data, list(form.non_field_errors())
        if first:
            # Nothing has been typed yet, so nothing is wrong yet.
            form = self.form(initial={key: form.data.get(key) for key in form.fields})
        try:
            preview = self.preview(data) if self.targets else {}
        except WorkflowError as error:
            preview, problems = {}, list(dict.fromkeys([*problems, str(error)]))
        carried = [
            (key, value)
            for key in ("action", "select_across", helpers.ACTION_CHECKBOX_NAME)
            for value in self.request.POST.getlist(key)
        ]
        carried += [("as_of", str(data.get("as_of") or clock.now()))]
        carried += [("shown", str(len(self.targets))), ("post", "yes")]
        carried += preview.get("carried", [])
        fields = sorted(form.visible_fields(), key=_place)
        context = {
            "title": f"{self.label} {self._name(self.ids)}?" if self.ids else "Nothing to do",
            "action": self,
            "fields": fields,
            "hidden": [f for f in form.hidden_fields() if f.name not in dict(carried)],
            "problems": problems,
            "preview": preview,
            "sample": [self.admin.summary(obj) for obj in self.targets[:SAMPLE]],
            "unnamed": max(len(self.targets) - SAMPLE, 0),
            "left_out": self._left_out(),
            "carried": carried,
            "back": back,
        }
        return self.admin.page(self.request, "confirm.html", context)


class Switch(Action[Any]):
    """Pauses or resumes a queue or a schedule."""

    call: ClassVar[Callable[[str], object]]

    def apply(self, data: dict[str, Any]) -> ActionResult:
        for name in self.ids:
            type(self).call(name)
        return self.done(f"{self.label}d")


class Pausing(Switch):
    name, label, exclusion = "pause", "Pause", "Only one that is not paused can be paused."

    @classmethod
    def applies(cls, obj: Any) -> bool:
        return not obj.paused


class Resuming(Switch):
    name, label, exclusion = "resume", "Resume", "Only one that is paused can be resumed."

    @classmethod
    def applies(cls, obj: Any) -> bool:
        return bool(obj.paused)
