"""Defines the admin for schedules, which can pause, trigger and backfill them."""

from datetime import datetime
from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.functional import lazy
from django.utils.html import format_html
from django.utils.text import format_lazy
from django.utils.timezone import get_current_timezone_name

from ..arguments import epoch_ms
from ..features.schedules import backfill_ticks, declaring, editing, ticks
from ..formatting import MINUTE, counted
from ..inspection import clock
from ..models import Schedule, WorkflowStatus
from . import display, links
from .action_admin import ActionAdmin, bulk_action, permission_check
from .actions import SAMPLE_SIZE, Action, ActionResult, PauseAction, ReasonForm, ResumeAction
from .base import Summary
from .display import Badge
from .filters import DateTimeLocalInput
from .workflow_list import newest_first, visible_workflows

_RUNS_SHOWN = 10
_ZONE_HELP = format_lazy("In {}.", lazy(get_current_timezone_name, str)())
_TIME_FORMAT = "%a %Y-%m-%d %H:%M:%S %Z"


def _upcoming(row: Schedule, count: int) -> list[int]:
    return [epoch_ms(run, "run") for run in row.next_runs(count)]


def _status(row: Schedule, now: int) -> tuple[Badge, str]:
    """Returns a schedule's badge, and a sentence that explains it."""
    if row.removed_at is not None:
        return Badge("Removed", "quiet"), "No running worker's code declares it any more."
    if row.paused:
        return Badge("Paused", "warn"), "It starts nothing until it is resumed."
    if row.problem:
        return Badge("Failing", "bad"), row.problem
    if row.next_tick_at is not None and row.next_tick_at < now - MINUTE:
        return Badge("Overdue", "bad"), "Its tick is due, and no worker has fired it."
    return Badge("Active", "good"), ""


class Pause(PauseAction):
    """This action pauses schedules."""

    codename, call = "pause_schedule", editing.pause
    effect = "The schedule starts nothing more, even after a deploy. Its live runs continue."


class Resume(ResumeAction):
    """This action resumes paused schedules."""

    codename, call = "pause_schedule", editing.resume
    effect = "The schedule continues from now. Use Backfill to run the ticks that it missed."


class Trigger(Action[Schedule]):
    """This action starts each schedule's workflow once, now."""

    name, label, codename = "trigger", "Trigger", "trigger_schedule"
    effect = "The schedule's workflow starts once, now. The next tick stays as it is."

    def apply(self, data: dict[str, Any]) -> ActionResult:
        handles = {name: editing.trigger(name) for name in self.ids}
        entries = {
            name: f"Triggered, as “{run.id}”." for name, run in handles.items() if run.created
        }
        result = ActionResult(self.result("Triggered", list(entries)).message, entries)
        if skipped := len(handles) - len(entries):
            result.message += f" Skipped {skipped:,}, whose last run has not ended."
        if len(handles) == 1 and links.may_see(self.admin.admin_site, self.request, WorkflowStatus):
            result.url = links.url(
                self.admin.admin_site, WorkflowStatus, "change", handles[self.ids[0]].id
            )
        return result


class BackfillForm(ReasonForm):
    """This form takes the period to backfill."""

    start = forms.DateTimeField(label="From", widget=DateTimeLocalInput, help_text=_ZONE_HELP)
    end = forms.DateTimeField(label="To", widget=DateTimeLocalInput, help_text="Not included.")


class Backfill(Action[Schedule]):
    """This action starts the workflows for the past ticks in a period."""

    name, label, codename = "backfill", "Backfill", "backfill_schedule"
    effect = "The workflow starts for each past tick in the period, unless that tick has run."
    form_class = BackfillForm
    preview_template = "admin/dbos_django/previews/backfill.html"
    preview_uses_form = True

    def preview(self, data: dict[str, Any]) -> dict[str, Any]:
        if "start" not in data or "end" not in data:
            return {}
        start, end = data["start"], data["end"]
        return {"periods": [self._period(row, start, end) for row in self.targets[:SAMPLE_SIZE]]}

    def _period(self, row: Schedule, start: datetime, end: datetime) -> dict[str, Any]:
        due = backfill_ticks.in_period(row, start, end, clock.now())
        ids = [ticks.tick_id(row.name, tick) for tick in due]
        return {
            "name": row.name,
            "ticks": f"{len(due):,}",
            "ends": due and (due[0], due[-1]),
            "ran": WorkflowStatus.objects.filter(pk__in=ids).count(),
        }

    def apply(self, data: dict[str, Any]) -> ActionResult:
        start, end = data["start"], data["end"]
        started = {
            name: sum(run.created for run in editing.backfill(name, start, end))
            for name in self.ids
        }
        period = f"{start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M %Z}"
        return ActionResult(
            f"Started {counted(sum(started.values()), 'run')} for {period}.",
            {name: f"Backfilled {period}: {counted(n, 'run')}." for name, n in started.items()},
        )


class ScheduleAdmin(ActionAdmin):
    """This model admin lists the schedules, including those that have no row yet."""

    list_display = ["schedule", "state", "expression", "next_run", "last_run", "policy"]
    ordering = ["name"]
    search_fields = ["name", "workflow_name"]

    action_classes = [Trigger, Backfill, Pause, Resume]
    actions = ["pause", "resume", "trigger", "backfill"]
    pause, has_pause_permission = bulk_action(Pause), permission_check(Pause)
    resume, has_resume_permission = bulk_action(Resume), permission_check(Resume)
    trigger, has_trigger_permission = bulk_action(Trigger), permission_check(Trigger)
    backfill, has_backfill_permission = bulk_action(Backfill), permission_check(Backfill)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Schedule]:
        return Schedule.objects.of_this_app().defer("inputs", "context").order_by("name")

    def unstored(self) -> list[Any]:
        stored = Schedule.objects.filter(name__in=declaring.declared).values_list("name", flat=True)
        names = sorted(declaring.declared.keys() - set(stored))
        return [declaring.new_row(name, declaring.declaration(name), clock.now()) for name in names]

    def summary(self, obj: Schedule) -> Summary:
        badge, _ = _status(obj, clock.now())
        return Summary(obj.name, self.url("change", obj.name), badge, obj.cron)

    def details(self, request: HttpRequest, obj: Any) -> dict[str, Any]:
        upcoming = [
            format_html(
                "{}, {}",
                obj.ticks.local(at).strftime(_TIME_FORMAT),
                display.relative_time(at, obj.now),
            )
            for at in _upcoming(obj, _RUNS_SHOWN)
        ]
        return {
            "why": _status(obj, obj.now)[1],
            "facts": [
                ("Workflow", obj.workflow_name),
                ("Expression", obj.cron),
                ("Time zone", obj.timezone),
                ("Catch up", obj.catch_up),
                ("Overlap", obj.overlap),
                ("Queue", obj.options.get("queue") or "The workflow's own"),
                ("Last tick", self.last_run(obj)),
                ("Declared", "In the code" if obj.declared else "At run time"),
            ],
            "lists": [("Next runs", upcoming)],
            **self._latest_runs(request, obj.name),
        }

    def _latest_runs(self, request: HttpRequest, name: str) -> dict[str, Any]:
        """Finds the runs by id, since ids sort by tick and ``schedule_name`` has no index."""
        if (rows := visible_workflows(self.admin_site, request)) is None:
            return {}
        prefix = f"sched-{name}-"
        runs = rows.filter(schedule_name=name)
        fired = runs.filter(pk__range=(f"{prefix}0", f"{prefix}:")).order_by("-pk")[:_RUNS_SHOWN]
        triggered = newest_first(runs.filter(pk__startswith=f"{prefix}trigger-"))[:_RUNS_SHOWN]
        return {
            "workflows_title": "Latest runs",
            "workflows": sorted([*fired, *triggered], key=lambda row: -row.created_at)[
                :_RUNS_SHOWN
            ],
            "workflows_url": links.workflows(self.admin_site, q=prefix, schedule_name=name),
        }

    @admin.display(description="Schedule")
    def schedule(self, row: Schedule) -> str:
        other = row.workflow_name if row.workflow_name != row.name else ""
        return format_html("{}<small>{}</small>", row.name, other)

    @admin.display(description="Status")
    def state(self, row: Any) -> str:
        badge, why = _status(row, row.now)
        return badge._replace(title=why).html()

    @admin.display(description="When")
    def expression(self, row: Schedule) -> str:
        return format_html(
            '<code class="dbos-time">{}</code><small>{}</small>', row.cron, row.timezone
        )

    @admin.display(description="Next run")
    def next_run(self, row: Any) -> str:
        return display.relative_time(row.next_tick_at if row.active else None, row.now)

    @admin.display(description="Last tick")
    def last_run(self, row: Any) -> str:
        return display.relative_time(row.last_tick_at, row.now)

    @admin.display(description="Policies")
    def policy(self, row: Schedule) -> str:
        return f"Catch up: {row.catch_up}. Overlap: {row.overlap}."
