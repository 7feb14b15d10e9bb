"""Defines ``Action``, the base class of every change that can be made in the admin.

An action says what it would do (``plan``) and does it (``apply``). ``confirmation`` has what all
actions share: the page, the comparison with what that showed, and the admin's log.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from django import forms
from django.contrib.admin.models import CHANGE
from django.db.models import Model
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from . import display
from .base import ConsoleAdmin
from .plans import Plan

if TYPE_CHECKING:
    from django.utils.functional import _StrOrPromise

M = TypeVar("M", bound=Model)
Data = dict[str, Any]

#: How many of the chosen objects a confirmation page names.
SAMPLE_SIZE = 20


class ReasonForm(forms.Form):
    """This is the base form of a confirmation page. It asks for the reason for the change."""

    reason = forms.CharField(
        required=False,
        max_length=1000,
        label=_("Reason"),
        help_text=_("Optional. It is kept in the history."),
    )
    # Without this, a workflow that starts children all the time could never be cancelled with them.
    allow_growth = forms.BooleanField(
        required=False, label=_("Go ahead even if these counts grow before I confirm")
    )


@dataclass(frozen=True)
class Phrase:
    """A phrase is a sentence about objects. It names a single one, and counts several."""

    one: "_StrOrPromise"
    #: An ``ngettext_lazy`` message whose number is named "n".
    several: "_StrOrPromise"

    def about(self, ids: list[str]) -> str:
        if len(ids) == 1:
            return self.one % {"id": ids[0]}
        return self.several % {"n": len(ids), "count": display.number(len(ids))}


_LEAVES_OUT = Phrase(
    _("This leaves out “%(id)s”."),
    ngettext_lazy(
        "This leaves out %(count)s of those chosen.",
        "This leaves out %(count)s of those chosen.",
        "n",
    ),
)


@dataclass
class ActionResult:
    """An action returns this to say what it changed."""

    message: str
    #: The text of each admin log entry, by the primary key of the object that changed. It is
    #: stored, so it is not translated.
    log_entries: dict[str, str]
    #: The page to redirect to. None returns to the page that the user came from.
    url: str | None = None


class Action(Generic[M]):
    """An action is one request to change objects, from a button or from a list's action menu.

    A subclass sets the class attributes, and implements ``apply`` and perhaps ``plan``. ``chosen``
    holds the objects that the user picked, and ``targets`` those that the action applies to.
    """

    name: ClassVar[str]
    #: The permission that it needs, without the app label.
    codename: ClassVar[str]
    #: The texts of its button, of its entry in a list's menu, and of the button that confirms.
    label: ClassVar["_StrOrPromise"]
    menu_label: ClassVar["_StrOrPromise"]
    yes: ClassVar["_StrOrPromise"]
    #: The title of the confirmation page, and the message afterwards.
    question: ClassVar[Phrase]
    done: ClassVar[Phrase]
    #: What will happen, and why the objects that it does not apply to are left out.
    effect: ClassVar["_StrOrPromise"] = ""
    exclusion: ClassVar["_StrOrPromise"] = ""
    dangerous: ClassVar[bool] = False
    form_class: ClassVar[type[ReasonForm]] = ReasonForm
    preview_template: ClassVar[str | None] = None
    #: The form's fields that ``plan`` reads. It is not called while one of them is invalid.
    plan_fields: ClassVar[tuple[str, ...]] = ()
    #: The tick boxes by which the user accepts a warning. They are cleared if the plan changes.
    consent_fields: ClassVar[tuple[str, ...]] = ()
    log_flag: ClassVar[int] = CHANGE
    do_not_call_in_templates = True

    def __init__(self, admin: ConsoleAdmin, request: HttpRequest, chosen: list[M]) -> None:
        self.admin, self.request, self.chosen = admin, request, chosen
        self.targets = chosen
        #: A sentence or two for each reason why some of the chosen objects are not targets.
        self.left_out: list[str] = []
        self.leave_out(lambda obj: not self.applies(obj), self.exclusion)

    @property
    def ids(self) -> list[str]:
        return [str(obj.pk) for obj in self.targets]

    def leave_out(self, test: Callable[[M], object], reason: "_StrOrPromise") -> None:
        """Removes the targets that pass the test, and arranges to tell the user why."""
        if ids := [str(obj.pk) for obj in self.targets if test(obj)]:
            self.left_out.append(f"{_LEAVES_OUT.about(ids)} {reason}")
            self.targets = [obj for obj in self.targets if not test(obj)]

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

    def initial(self) -> Data:
        return {}

    def form(self, data: Any = None, initial: Any = None) -> ReasonForm:
        return self.form_class(data, initial=initial)

    def needless_fields(self, plan: Plan) -> set[str]:
        """Names the form's fields that would make no difference, and so are not shown."""
        return set()

    def plan(self, data: Data) -> Plan:
        """Works out what the action would do, and changes nothing. It may call ``leave_out``."""
        return Plan()

    def preview(self, plan: Plan) -> Data:
        """Returns the context for ``preview_template``."""
        return plan.amounts | plan.details

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        """Makes the change. It runs in a transaction, and runs again if that is retried."""
        raise NotImplementedError

    def result(self, log_entry: str, ids: list[str] | None = None) -> ActionResult:
        """Builds the result of changing the targets, or only those with these primary keys."""
        ids = self.ids if ids is None else ids
        return ActionResult(self.done.about(ids), dict.fromkeys(ids, log_entry))


class PauseOrResume(Action[Any]):
    """This action calls a pause or resume function for each queue or schedule."""

    call: ClassVar[Callable[[str], object]]
    log_entry: ClassVar[str]

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        for name in self.ids:
            type(self).call(name)
        return self.result(self.log_entry)


class PauseAction(PauseOrResume):
    """This is the base class for pausing queues and schedules."""

    name, log_entry = "pause", "Paused."
    label, yes = _("Pause"), _("Yes, pause")
    exclusion = _("What is already paused cannot be paused again.")

    @classmethod
    def applies(cls, obj: Any) -> bool:
        return not obj.paused


class ResumeAction(PauseOrResume):
    """This is the base class for resuming queues and schedules."""

    name, log_entry = "resume", "Resumed."
    label, yes = _("Resume"), _("Yes, resume")
    exclusion = _("What is not paused cannot be resumed.")

    @classmethod
    def applies(cls, obj: Any) -> bool:
        return bool(obj.paused)
