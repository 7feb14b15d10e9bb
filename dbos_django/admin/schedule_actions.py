"""Defines the actions that pause, resume, trigger, backfill, reset and delete schedules."""

from datetime import datetime

from django import forms
from django.contrib.admin.models import DELETION
from django.utils.functional import lazy
from django.utils.text import format_lazy
from django.utils.timezone import get_current_timezone_name
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext, ngettext_lazy

from ..features.schedules import backfill_ticks, editing, ticks, timings
from ..formatting import counted
from ..inspection import clock
from ..models import Schedule, WorkflowStatus
from . import display, links, schedule_words
from .actions import (
    SAMPLE_SIZE,
    Action,
    ActionResult,
    Data,
    PauseAction,
    Phrase,
    ReasonForm,
    ResumeAction,
)
from .filters import DateTimeLocalInput
from .plans import Plan


class Pause(PauseAction):
    """This action pauses schedules."""

    codename, call = "pause_schedule", editing.pause
    menu_label = _("Pause selected schedules")
    question = Phrase(
        _("Pause the schedule “%(id)s”?"),
        ngettext_lazy("Pause %(count)s schedule?", "Pause %(count)s schedules?", "n"),
    )
    done = Phrase(
        _("Paused the schedule “%(id)s”."),
        ngettext_lazy("Paused %(count)s schedule.", "Paused %(count)s schedules.", "n"),
    )
    effect = _("The schedule starts nothing more, even after a deploy. Its live runs continue.")

    @classmethod
    def offered(cls, obj: Schedule) -> bool:
        return obj.active


class Resume(ResumeAction):
    """This action resumes paused schedules."""

    codename, call = "pause_schedule", editing.resume
    menu_label = _("Resume selected schedules")
    question = Phrase(
        _("Resume the schedule “%(id)s”?"),
        ngettext_lazy("Resume %(count)s schedule?", "Resume %(count)s schedules?", "n"),
    )
    done = Phrase(
        _("Resumed the schedule “%(id)s”."),
        ngettext_lazy("Resumed %(count)s schedule.", "Resumed %(count)s schedules.", "n"),
    )
    effect = _("The schedule continues from now. Use Backfill to run the ticks that it missed.")


class StartingAction(Action[Schedule]):
    """This is the base class of the actions that start a schedule's workflow."""

    exclusion = _("A schedule that the code no longer declares can start nothing.")

    @classmethod
    def applies(cls, obj: Schedule) -> bool:
        return obj.removed_at is None

    def plan(self, data: Data) -> Plan:
        """The user has to look again if a schedule has been given another workflow or time."""
        return Plan(terms={row.name: [row.workflow_name, row.cron] for row in self.targets})


class Trigger(StartingAction):
    """This action starts each schedule's workflow once, now."""

    name, codename = "trigger", "trigger_schedule"
    label, yes = _("Trigger"), _("Yes, trigger")
    menu_label = _("Trigger selected schedules")
    question = Phrase(
        _("Trigger the schedule “%(id)s”?"),
        ngettext_lazy("Trigger %(count)s schedule?", "Trigger %(count)s schedules?", "n"),
    )
    done = Phrase(
        _("Triggered the schedule “%(id)s”."),
        ngettext_lazy("Triggered %(count)s schedule.", "Triggered %(count)s schedules.", "n"),
    )
    effect = _("The schedule's workflow starts once, now. The next tick stays as it is.")

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        site, handles = self.admin.admin_site, {name: editing.trigger(name) for name in self.ids}
        entries = {
            name: f"Triggered, as “{run.id}”." for name, run in handles.items() if run.created
        }
        result = ActionResult(self.done.about(list(entries)), entries)
        if skipped := len(handles) - len(entries):
            words = ngettext(
                "Skipped %(count)s, whose last run has not ended.",
                "Skipped %(count)s, whose last runs have not ended.",
                skipped,
            )
            result.message += f" {display.with_count(words, skipped)}"
        if len(handles) == 1 and links.may_see(site, self.request, WorkflowStatus):
            result.url = links.url(site, WorkflowStatus, "change", handles[self.ids[0]].id)
        return result


class BackfillForm(ReasonForm):
    """This form takes the period to backfill."""

    start = forms.DateTimeField(
        label=_("From"),
        widget=DateTimeLocalInput,
        help_text=format_lazy(_("In {zone}."), zone=lazy(get_current_timezone_name, str)()),
    )
    end = forms.DateTimeField(
        label=_("To"), widget=DateTimeLocalInput, help_text=_("Not included.")
    )


class Backfill(StartingAction):
    """This action starts the workflows for the past ticks in a period."""

    name, codename = "backfill", "backfill_schedule"
    label, yes = _("Backfill"), _("Yes, backfill")
    menu_label = _("Backfill selected schedules")
    question = Phrase(
        _("Backfill the schedule “%(id)s”?"),
        ngettext_lazy("Backfill %(count)s schedule?", "Backfill %(count)s schedules?", "n"),
    )
    done = Phrase(
        _("Backfilled the schedule “%(id)s”."),
        ngettext_lazy("Backfilled %(count)s schedule.", "Backfilled %(count)s schedules.", "n"),
    )
    effect = _("The workflow starts for each past tick in the period, unless that tick has run.")
    form_class = BackfillForm
    plan_fields = ("start", "end")
    preview_template = "admin/dbos_django/previews/backfill.html"

    def plan(self, data: Data) -> Plan:
        start, end, plan = data["start"], data["end"], super().plan(data)
        periods = [_period(row, start, end) for row in self.targets]
        return Plan(
            terms={name: [terms, start, end] for name, terms in plan.terms.items()},
            amounts={"runs": sum(period["ticks"] - period["ran"] for period in periods)},
            details={"periods": periods[:SAMPLE_SIZE]},
        )

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        start, end = data["start"], data["end"]
        started = {
            name: sum(run.created for run in editing.backfill(name, start, end))
            for name in self.ids
        }
        total, period = sum(started.values()), f"{start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M %Z}"
        runs = ngettext("Started %(count)s run.", "Started %(count)s runs.", total)
        return ActionResult(
            f"{self.done.about(self.ids)} {display.with_count(runs, total)}",
            {name: f"Backfilled {period}: {counted(n, 'run')}." for name, n in started.items()},
        )


def _period(row: Schedule, start: datetime, end: datetime) -> Data:
    """Describes a schedule's ticks in a period, and how many of them have run."""
    due = backfill_ticks.in_period(row, start, end, clock.now())
    ids = [ticks.tick_id(row.name, tick) for tick in due]
    return {
        "name": row.name,
        "ticks": len(due),
        "first": min(due, default=None),
        "last": max(due, default=None),
        "ran": WorkflowStatus.objects.filter(pk__in=ids).count(),
    }


class ResetTiming(Action[Schedule]):
    """This action drops the override, so that the declared timing applies again."""

    name, codename = "reset", "change_schedule"
    label, yes = _("Reset timing"), _("Yes, reset timing")
    menu_label = _("Reset the timing of selected schedules")
    question = Phrase(
        _("Reset the timing of the schedule “%(id)s”?"),
        ngettext_lazy(
            "Reset the timing of %(count)s schedule?",
            "Reset the timing of %(count)s schedules?",
            "n",
        ),
    )
    done = Phrase(
        _("Reset the timing of the schedule “%(id)s”."),
        ngettext_lazy(
            "Reset the timing of %(count)s schedule.",
            "Reset the timing of %(count)s schedules.",
            "n",
        ),
    )
    effect = _("The timing in the code applies again, from now on.")
    exclusion = _("Only a declared schedule whose timing has been changed can be reset.")
    preview_template = "admin/dbos_django/previews/reset_timing.html"

    @classmethod
    def applies(cls, obj: Schedule) -> bool:
        return obj.override is not None and obj.removed_at is None

    def plan(self, data: Data) -> Plan:
        declared = [
            (row.name, schedule_words.in_full(timings.declared_timing(row)))
            for row in self.targets[:SAMPLE_SIZE]
        ]
        terms = {row.name: row.override for row in self.targets}
        return Plan(terms=terms, details={"declared": declared})

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        for name in self.ids:
            editing.reset(name)
        return self.result("Reset the timing.")


class Delete(Action[Schedule]):
    """This action deletes schedules that the code does not declare."""

    name, codename = "delete", "delete_schedule"
    label, yes = _("Delete"), _("Yes, delete")
    menu_label = _("Delete selected schedules")
    question = Phrase(
        _("Delete the schedule “%(id)s”?"),
        ngettext_lazy("Delete %(count)s schedule?", "Delete %(count)s schedules?", "n"),
    )
    done = Phrase(
        _("Deleted the schedule “%(id)s”."),
        ngettext_lazy("Deleted %(count)s schedule.", "Deleted %(count)s schedules.", "n"),
    )
    effect = _("The schedule is erased for good. The workflows that it has started stay.")
    exclusion = _("A schedule that the code declares has to be removed there.")
    dangerous = True
    log_flag = DELETION

    @classmethod
    def applies(cls, obj: Schedule) -> bool:
        return not editing.is_declared(obj.name, obj)

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        for name in self.ids:
            editing.delete(name)
        return self.result("Deleted.")
