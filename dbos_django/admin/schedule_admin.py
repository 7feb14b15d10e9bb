"""Schedules: their next runs, pausing them, running one now, and filling in missed ticks."""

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
from .actions import SAMPLE, Action, ActionResult, Pausing, ReasonForm, Resuming
from .base import Summary
from .display import Badge
from .filters import MomentInput
from .workflow_list import newest_first, visible_workflows

_RUNS = 10
_ZONE = format_lazy("In {}.", lazy(get_current_timezone_name, str)())
_PATTERN = "%a %Y-%m-%d %H:%M:%S %Z"


def _upcoming(row: Schedule, count: int) -> list[int]:
    return [epoch_ms(run, "run") for run in row.next_runs(count)]


def _standing(row: Schedule, now: int) -> tuple[Badge, str]:
    if row.removed_at is not None:
        return Badge("Removed", "quiet"), "No running worker's code declares it any more."
    if row.paused:
        return Badge("Paused", "warn"), "It starts nothing until it is resumed."
    if row.problem:
        return Badge("Failing", "bad"), row.problem
    if row.next_tick_at is not None and row.next_tick_at < now - MINUTE:
        return Badge("Overdue", "bad"), "Its tick is due, and no worker has fired it."
    return Badge("Active", "good"), ""


class Pause(Pausing):
    codename, call = "pause_schedule", editing.pause
    effect = "The schedule starts nothing more, even after a deploy. Its live runs go on."


class Resume(Resuming):
    codename, call = "pause_schedule", editing.resume
    effect = "The schedule goes on from now. Backfill runs the ticks that fell in the pause."


class Trigger(Action[Schedule]):
    name, label, codename = "trigger", "Trigger", "trigger_schedule"
    effect = "The schedule's workflow starts once, now. The next tick stays as it is."

    def apply(self, data: dict[str, Any]) -> ActionResult:
        handles = {name: editing.trigger(name) for name in self.ids}
        entries = {
            name: f"Triggered, as “{run.id}”." for name, run in handles.items() if run.created
        }
        done = ActionResult(self.done("Triggered", list(entries)).message, entries)
        if skipped := len(handles) - len(entries):
            done.message += f" Skipped {skipped:,}, whose last run has not ended."
        if len(handles) == 1 and links.may_see(self.admin.admin_site, self.request, WorkflowStatus):
            done.url = links.url(
                self.admin.admin_site, WorkflowStatus, "change", handles[self.ids[0]].id
            )
        return done


class BackfillForm(ReasonForm):
    start = forms.DateTimeField(label="From", widget=MomentInput, help_text=_ZONE)
    end = forms.DateTimeField(label="To", widget=MomentInput, help_text="Not included.")


class Backfill(Action[Schedule]):
    name, label, codename = "backfill", "Backfill", "backfill_schedule"
    effect = "The workflow starts for each past tick in the period, unless that tick has run."
    form_class = BackfillForm
    preview_template = "admin/dbos_django/previews/backfill.html"
    previews_form = True

    def preview(self, data: dict[str, Any]) -> dict[str, Any]:
        if "start" not in data or "end" not in data:
            return {}
        start, end = data["start"], data["end"]
        return {"periods": [self._period(row, start, end) for row in self.targets[:SAMPLE]]}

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
        badge, _ = _standing(obj, clock.now())
        return Summary(obj.name, self.url("change", obj.name), badge, obj.cron)

    def details(self, request: HttpRequest, obj: Any) -> dict[str, Any]:
        upcoming = [
            format_html(
                "{}, {}", obj.ticks.local(at).strftime(_PATTERN), display.relative(at, obj.now)
            )
            for at in _upcoming(obj, _RUNS)
        ]
        return {
            "why": _standing(obj, obj.now)[1],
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
            **self._runs(request, obj.name),
        }

    def _runs(self, request: HttpRequest, name: str) -> dict[str, Any]:
        """Found by their ids, which sort by tick. The schedule's name has no index."""
        if (rows := visible_workflows(self.admin_site, request)) is None:
            return {}
        prefix = f"sched-{name}-"
        runs = rows.filter(schedule_name=name)
        fired = runs.filter(pk__range=(f"{prefix}0", f"{prefix}:")).order_by("-pk")[:_RUNS]
        triggered = newest_first(runs.filter(pk__startswith=f"{prefix}trigger-"))[:_RUNS]
        return {
            "workflows_title": "Latest runs",
            "workflows": sorted([*fired, *triggered], key=lambda row: -row.created_at)[:_RUNS],
            "workflows_url": links.workflows(self.admin_site, q=prefix, schedule_name=name),
        }

    @admin.display(description="Schedule")
    def schedule(self, row: Schedule) -> str:
        other = row.workflow_name if row.workflow_name != row.name else ""
        return format_html("{}<small>{}</small>", row.name, other)

    @admin.display(description="Status")
    def state(self, row: Any) -> str:
        badge, why = _standing(row, row.now)
        return badge._replace(title=why).html()

    @admin.display(description="When")
    def expression(self, row: Schedule) -> str:
        return format_html(
            '<code class="dbos-time">{}</code><small>{}</small>', row.cron, row.timezone
        )

    @admin.display(description="Next run")
    def next_run(self, row: Any) -> str:
        return display.relative(row.next_tick_at if row.active else None, row.now)

    @admin.display(description="Last tick")
    def last_run(self, row: Any) -> str:
        return display.relative(row.last_tick_at, row.now)

    @admin.display(description="Policies")
    def policy(self, row: Schedule) -> str:
        return f"Catch up: {row.catch_up}. Overlap: {row.overlap}."
