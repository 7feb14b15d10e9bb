"""Takes an action from its confirmation page to its commit.

An action does exactly what its page showed, once. Three things see to that:

- The page and the change both come from ``Action.plan``.
- The change is planned again while its rows are locked. If the page did not cover that plan
  (``plans.Shown``), nothing changes and the page is shown again.
- A form that is submitted again changes nothing (``once``).
"""

from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.admin import helpers
from django.contrib.admin.models import DELETION
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..errors import WorkflowError, WrongState
from . import once, plans
from .actions import SAMPLE_SIZE, Action, Data, ReasonForm
from .display import with_count
from .plans import Plan, Shown
from .selection import SelectionAdmin

#: The fields by which Django's list says which action to run, and on what.
_LIST_FIELDS = ("action", "select_across", helpers.ACTION_CHECKBOX_NAME)


def _field_order(field: forms.BoundField) -> tuple[bool, bool]:
    """Sorts checkboxes after the other fields, and the reason last."""
    return field.name == "reason", field.widget_type == "checkbox"


class Confirmation:
    """A confirmation answers one request for an action. ``back`` is where the user came from."""

    def __init__(
        self,
        admin: SelectionAdmin,
        request: HttpRequest,
        action_class: type[Action[Any]],
        chosen: list[Any],
        back: str,
    ) -> None:
        self.admin, self.request, self.back = admin, request, back
        self.is_from_list = "action" in request.POST
        # A POST without this field comes from a script, and had no page that it could exceed.
        given = request.POST.get(plans.FIELD)
        self.shown = None if given is None else Shown.parse(given)
        self.action = action_class(admin, request, chosen)
        self.notes: list[str] = []
        if self.shown is not None:
            self._drop_newcomers(self.shown)

    def _drop_newcomers(self, shown: Shown) -> None:
        """Leaves out what has come to match "Select all" since the page was first shown."""
        seen = [obj for obj in self.action.chosen if shown.included(str(obj.pk))]
        if count := len(self.action.chosen) - len(seen):
            note = ngettext(
                "%(count)s more has come to match since you chose. It is left out.",
                "%(count)s more have come to match since you chose. They are left out.",
                count,
            )
            self.notes.append(with_count(note, count))
            self._begin_again(seen)

    def _begin_again(self, chosen: list[Any]) -> None:
        self.action = type(self.action)(self.admin, self.request, chosen)

    def respond(self) -> HttpResponse:
        """Shows the confirmation page or, once the user has confirmed, makes the change."""
        posted = self.request.POST
        if posted.get("post") != "yes":
            return self._page(self.action.form(self.action.initial()), is_first=True)
        form = self.action.form(posted.copy())
        if not form.is_valid() or "_preview" in posted:
            return self._page(form)
        try:
            response = once.commit(self.request, lambda: self._commit(form.cleaned_data))
        except WorkflowError as error:
            self._begin_again(self.action.chosen)
            return self._page(form, str(error))
        for note in [*self.notes, *self.action.left_out]:
            messages.warning(self.request, note)
        return response

    def _plan(self, data: Data) -> Plan:
        """Plans the action, and refuses one that reaches further than the user may."""
        plan = self.action.plan(data) if self.action.targets else Plan()
        if not plan.relatives:
            return plan
        if len(plan.relatives) + len(self.action.targets) > self.admin.max_selection:
            refusal = _(
                "With their relatives these are more than %(count)s workflows, which is the limit "
                "for one action. Use “manage.py workflows” instead."
            )
            raise WrongState(with_count(refusal, self.admin.max_selection))
        relatives = self.admin.load(self.request, plan.relatives)
        allowed = sum(self.action.permitted(self.admin, self.request, row) for row in relatives)
        if count := len(plan.relatives) - allowed:
            refusal = ngettext(
                "This would also change %(count)s related workflow, and you may not do that.",
                "This would also change %(count)s related workflows, and you may not do that.",
                count,
            )
            raise WrongState(with_count(refusal, count))
        return plan

    def _as_shown(self, plan: Plan, data: Data) -> Shown:
        options = [data.get(name) for name in self.action.plan_fields]
        chosen = [str(obj.pk) for obj in self.action.chosen]
        return Shown.of(plan, chosen, self.action.ids, options)

    def _commit(self, data: Data) -> once.Answer:
        plan = self._locked_plan(data)
        if not self.action.targets:
            raise once.LookAgain(_("Nothing was changed."))
        result = self.action.apply(plan, data)
        self.admin.write_log(self.request, self.action.log_flag, result.log_entries, data["reason"])
        is_gone = self.action.log_flag == DELETION and not self.is_from_list
        back = self.admin.url("changelist") if is_gone else self.back
        return once.Answer(result.message, result.url or back)

    def _locked_plan(self, data: Data) -> Plan:
        """Returns a plan that the page covered, and that was made with all of its rows locked.

        Starting a child locks its parent's row, so a tree that is locked cannot grow.
        """
        ids = [str(obj.pk) for obj in self.action.chosen]
        locked: set[str] = set()
        wanted = set(ids)
        while True:
            self.admin.lock(wanted - locked)
            locked |= wanted
            self._begin_again(self.admin.load(self.request, ids))
            plan = self._plan(data)
            now = self._as_shown(plan, data)
            if self.shown and not self.shown.covers(now, allow_growth=data["allow_growth"]):
                raise once.LookAgain(
                    _(
                        "Nothing was changed yet, because this is not what the page showed. Look "
                        "again, then confirm."
                    )
                )
            if (wanted := set(plan.relatives)) <= locked:
                return plan

    def _page(self, form: ReasonForm, problem: str = "", *, is_first: bool = False) -> HttpResponse:
        form.is_valid()
        action, data = self.action, form.cleaned_data
        problems, has_form = [problem], bool(action.targets)
        plan: Plan | None = None
        try:
            if not any(name in form.errors for name in action.plan_fields):
                plan = self._plan(data)
        except WorkflowError as error:
            problems.append(str(error))
        now = self._as_shown(plan or Plan(terms=dict.fromkeys(action.ids, "not shown")), data)
        needless = action.needless_fields(plan or Plan())
        if not data.get("allow_growth") and not (self.shown and self.shown.has_grown_to(now)):
            needless.add("allow_growth")
        if is_first:
            # Use an unbound form, so that required fields show no errors on the first visit.
            form = action.form(initial={key: form.data.get(key) for key in form.fields})
        elif self.shown and not self.shown.covers(now):
            form.data = {k: v for k, v in form.data.items() if k not in action.consent_fields}
        posted, targets = self.request.POST, action.targets
        hidden_values = [(key, value) for key in _LIST_FIELDS for value in posted.getlist(key)]
        hidden_values += [("post", "yes"), (plans.FIELD, str(now))]
        hidden_values += [(once.FIELD, once.token(self.request))]
        context = {
            "title": action.question.about(action.ids) if targets else _("Nothing to do"),
            "action": action,
            "has_form": has_form,
            "is_from_list": self.is_from_list,
            "can_update": not needless.issuperset(action.plan_fields),
            "fields": sorted((f for f in form if f.name not in needless), key=_field_order),
            "hidden_values": hidden_values,
            "problems": list(dict.fromkeys(filter(None, problems))),
            "left_out": [*self.notes, *action.left_out],
            "preview": action.preview(plan) if plan and targets else {},
            "sample": self.admin.summaries(targets[:SAMPLE_SIZE]),
            "unnamed": max(len(targets) - SAMPLE_SIZE, 0),
            "back": self.back,
        }
        return self.admin.page(self.request, "confirm.html", context)
