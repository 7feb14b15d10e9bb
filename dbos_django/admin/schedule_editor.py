"""Serves the pages that add and change a schedule.

The page shows the next runs, and a hidden field records the timing that they belong to. Saving any
other timing only shows the page again. ``schedule_form.js`` renews both as the user types.
"""

from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from django.contrib.admin.models import ADDITION, CHANGE
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ..cron import Timing
from ..engine import definitions
from ..errors import InvalidArgument, WorkflowError
from ..features.schedules import declaring, editing, ticks, timings
from ..inspection import clock
from ..models import Schedule
from . import once, schedule_access, schedule_words, start_page
from .actions import ReasonForm
from .arguments_form import ArgumentsForm, Call
from .schedule_forms import PoliciesForm, TimingForm, track_changes
from .selection import SelectionAdmin

_RUNS_SHOWN = 5


class ChangeButton:
    """This stands among the actions on a schedule's page, and leads to the form."""

    name, label = "edit", gettext_lazy("Change")


def add_view(admin: SelectionAdmin, request: HttpRequest) -> HttpResponse:
    """Shows the functions to choose from or, once there is a choice, the form."""
    site, name = admin.admin_site, request.GET.get("workflow")
    if not (admin.has_view_permission(request) and admin.has_add_permission(request)):
        raise PermissionDenied
    if name is None:
        functions = [
            (name, start_page.summary_of(found), admin.url("add", workflow=name))
            for name, found in sorted(definitions.workflows.items())
            if schedule_access.may_schedule(site, request, name)
        ]
        context = {"title": _("Add a schedule"), "functions": functions}
        return admin.page(request, "schedule/choice.html", context)
    if not schedule_access.may_start(site, request, name):
        raise PermissionDenied
    if not schedule_access.may_schedule(site, request, name):
        raise Http404
    return once.earlier_answer(admin, request) or Editor(admin, request, name, None).respond()


def edit_view(admin: SelectionAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
    if (row := admin.find(request, object_id)) is None:
        return HttpResponseRedirect(admin.url("changelist"))
    if not admin.has_change_permission(request, row):
        raise PermissionDenied
    if row.removed_at is not None:
        return HttpResponseRedirect(admin.url("change", row.name))
    answer = once.earlier_answer(admin, request)
    return answer or Editor(admin, request, row.workflow_name, row).respond()


def _stored_call(row: Schedule) -> Call:
    return Call(*ticks.arguments_of(row.inputs, row.serialization))


class Editor:
    """An editor answers one request for the form. ``row`` is None for a new schedule."""

    def __init__(
        self, admin: SelectionAdmin, request: HttpRequest, workflow: str, row: Schedule | None
    ) -> None:
        self.admin, self.request, self.workflow, self.row = admin, request, workflow, row
        self.data = data = request.POST if request.method == "POST" else None
        self.is_declared = row is not None and editing.is_declared(row.name, row)
        self.timing = TimingForm(data, row.timing if row else None)
        self.policies = None if self.is_declared else PoliciesForm(data, row)
        self.reason = ReasonForm(data)
        #: Why the page has no fields for the arguments.
        self.no_arguments = ""
        self.arguments = None if self.is_declared else self._arguments_form()

    def _arguments_form(self) -> ArgumentsForm | None:
        site, request, row = self.admin.admin_site, self.request, self.row
        if row is not None and not (
            schedule_access.may_view_payloads(site, request)
            and schedule_access.may_start(site, request, self.workflow)
        ):
            self.no_arguments = _("You may not change them, so they stay as they are.")
            return None
        definition = definitions.workflows.get(self.workflow)
        bound = len(row.options.get("bound", ())) if row else 0
        if definition is None:
            self.no_arguments = _(
                "This process's code lacks the workflow, so they stay as they are."
            )
            return None
        if schedule_access.tick_parameter(definition, bound):
            # The stored arguments may be unreadable, or no longer fit the signature.
            with suppress(WorkflowError, TypeError):
                form = ArgumentsForm(
                    definition.fn,
                    self.data,
                    given=_stored_call(row) if row else None,
                    skip=definition.supplied_parameters + bound + 1,
                    choices=partial(start_page.visible_instances, site, request),
                )
                if row is None:
                    return form
                if not form.unsupported:
                    track_changes(form)
                    return form
        self.no_arguments = _("No form fits them, so they can be changed only from code.")
        return None

    def respond(self) -> HttpResponse:
        parts = [self.timing, self.policies, self.arguments, self.reason]
        is_saving = self.data is not None and "_preview" not in self.data
        if is_saving and all(form.is_valid() for form in parts if form is not None):
            try:
                return once.commit(self.request, self._change if self.row else self._add)
            except WorkflowError as error:
                return self._page(str(error))
        return self._page()

    def _as_shown(self, timing: Timing) -> str:
        return " ".join([self.workflow, *timing.columns.values()])

    def _check_shown(self, current: Timing | None) -> None:
        """A POST without the field comes from a script, and had no page that could mislead it."""
        resulting = self._as_shown(self.timing.applied_to(current))
        if self.request.POST.get("shown", resulting) != resulting:
            raise once.LookAgain(_("Nothing was saved yet. Check the next runs, then save again."))

    def _add(self) -> once.Answer:
        assert self.policies is not None
        assert self.arguments is not None
        name, (args, kwargs) = self.policies.cleaned_data["name"], self.arguments.call()
        if name in declaring.declared or Schedule.objects.filter(pk=name).exists():
            raise InvalidArgument(_("There is a schedule “%(id)s” already.") % {"id": name})
        options = self.timing.options | self.policies.options
        editing.create(name, self.workflow, args=args, kwargs=kwargs, **options)
        self._check_shown(None)
        when = schedule_words.for_log(self.timing.applied_to(None))
        self._log(name, ADDITION, f"Added, to start {self.workflow}: {when}.")
        message = _("Added the schedule “%(id)s”.") % {"id": name}
        return once.Answer(message, self.admin.url("change", name))

    def _change(self) -> once.Answer:
        assert self.row is not None
        name, back = self.row.name, self.admin.url("change", self.row.name)
        self.admin.lock([name])
        row = next(iter(self.admin.load(self.request, [name])), None)
        if row is None or row.workflow_name != self.workflow or row.removed_at is not None:
            raise once.LookAgain(_("Nothing was saved, because the schedule is no longer there."))
        self.row, before = row, row.timing
        after = self.timing.applied_to(before)
        options = self.policies.options if self.policies else {}
        changes = [f"{key} to {value or 'the usual one'}" for key, value in options.items()]
        if after != before:
            options |= self.timing.options
            was, now = map(schedule_words.for_log, (before, after))
            changes.insert(0, f"the timing to {now} (it was {was})")
        if self.arguments is not None and (touched := self.arguments.changed_data):
            options["args"], options["kwargs"] = self.arguments.call(stored=_stored_call(row))
            # Their values stay out of the log, which users without ``view_payloads`` can read.
            changes += [f"the argument {parameter}" for parameter in touched]
        if not options:
            return once.Answer(_("Nothing was changed."), back)
        editing.update(name, **options)
        if after != before:
            self._check_shown(before)
        self._log(name, CHANGE, f"Set {', '.join(changes)}.")
        return once.Answer(_("Changed the schedule “%(id)s”.") % {"id": name}, back)

    def _log(self, name: str, flag: int, text: str) -> None:
        reason = self.reason.cleaned_data["reason"]
        self.admin.write_log(self.request, flag, {name: text}, reason)

    def _preview(self) -> dict[str, Any]:
        """Returns the next runs of the timing that saving would leave, or why there are none."""
        form, now = self.timing, clock.now()
        current = self.row.timing if self.row else None
        if form.is_bound and not form.is_valid():
            return {"lines": [f"{f.label}: {error}" for f in form for error in f.errors]}
        if not form.is_bound and current is None:
            return {"lines": [_("Say when it runs, and they are shown here.")]}
        try:
            timing = form.applied_to(current)
            if timing.at is not None and timing.at <= now and timing != current:
                return {"lines": [_("That time has passed. Choose a later one.")]}
            upcoming = list(islice(timing.ticks.after(now), _RUNS_SHOWN))
        except InvalidArgument as error:
            return {"lines": [str(error)]}
        runs = schedule_words.runs(timing, upcoming, now)
        return {"lines": runs or [_("It has no more ticks.")], "shown": self._as_shown(timing)}

    def _page(self, problem: str = "") -> HttpResponse:
        row, definition = self.row, definitions.workflows.get(self.workflow)
        title = _("Change the schedule “%(id)s”") if row else _("Schedule %(id)s")
        context = {
            "title": title % {"id": row.name if row else self.workflow},
            "summary": start_page.summary_of(definition) if definition else "",
            "editor": self,
            "declared": row
            and row.declared
            and schedule_words.in_full(timings.declared_timing(row)),
            "options": [*(self.policies or ()), self.reason["reason"]],
            "problem": problem,
            "preview": self._preview(),
            "once": once.token(self.request),
            "back": self.admin.url("change", row.name) if row else self.admin.url("changelist"),
        }
        return self.admin.page(self.request, "schedule/form.html", context)
