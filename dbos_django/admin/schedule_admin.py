"""Defines the admin for schedules, which shows their state and their runs."""

from functools import partial
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ..arguments import epoch_ms
from ..features.schedules import declaring, ticks, timings
from ..inspection import clock
from ..models import Schedule
from . import (
    display,
    links,
    payloads,
    schedule_access,
    schedule_editor,
    schedule_status,
    schedule_words,
)
from .action_admin import ActionAdmin, bulk_action, non_atomic, permission_check
from .base import Summary
from .schedule_actions import Backfill, Delete, Pause, ResetTiming, Resume, Trigger
from .stored_values import named_arguments
from .workflow_list import newest_first, visible_workflows

_RUNS_SHOWN = 10


def _upcoming(row: Schedule, count: int) -> list[int]:
    return [epoch_ms(run, "run") for run in row.next_runs(count)]


class ScheduleAdmin(ActionAdmin):
    """This model admin lists the schedules, including those that have no row yet."""

    list_display = ["schedule", "state", "expression", "next_run", "last_run", "policy"]
    ordering = ["name"]
    search_fields = ["name", "workflow_name"]

    action_classes = [Trigger, Backfill, Pause, Resume, ResetTiming, Delete]
    actions = ["pause", "resume", "trigger", "backfill", "reset", "delete_selected"]
    pause, has_pause_permission = bulk_action(Pause), permission_check(Pause)
    resume, has_resume_permission = bulk_action(Resume), permission_check(Resume)
    trigger, has_trigger_permission = bulk_action(Trigger), permission_check(Trigger)
    backfill, has_backfill_permission = bulk_action(Backfill), permission_check(Backfill)
    reset, has_reset_permission = bulk_action(ResetTiming), permission_check(ResetTiming)
    delete_selected, has_delete_permission = bulk_action(Delete), permission_check(Delete)

    def has_add_permission(self, request: HttpRequest) -> bool:
        may_add = request.user.has_perm("dbos_django.add_schedule")
        return may_add and schedule_access.may_start(self.admin_site, request)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perm("dbos_django.change_schedule")

    def get_urls(self) -> list[URLPattern]:
        edit = self.route(
            "<path:object_id>/edit/", "edit", partial(schedule_editor.edit_view, self)
        )
        return [non_atomic(edit), *super().get_urls()]

    def add_view(
        self, request: HttpRequest, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        return schedule_editor.add_view(self, request)

    def buttons(self, request: HttpRequest, obj: Any) -> list[Any]:
        buttons = super().buttons(request, obj)
        if obj.removed_at is None and self.has_change_permission(request, obj):
            buttons.insert(0, (schedule_editor.ChangeButton, self.url("edit", obj.name)))
        return buttons

    def get_queryset(self, request: HttpRequest) -> QuerySet[Schedule]:
        return Schedule.objects.of_this_app().defer("inputs", "context").order_by("name")

    def unstored(self) -> list[Any]:
        stored = Schedule.objects.filter(name__in=declaring.declared).values_list("name", flat=True)
        names = sorted(declaring.declared.keys() - set(stored))
        return [declaring.new_row(name, declaring.declaration(name), clock.now()) for name in names]

    def summary(self, obj: Schedule) -> Summary:
        badge = schedule_status.badge(obj, clock.now())
        note = f"{obj.workflow_name} · {schedule_words.rule(obj.timing)}"
        return Summary(obj.name, self.url("change", obj.name), badge, note)

    def details(self, request: HttpRequest, obj: Any) -> dict[str, Any]:
        timing = obj.timing
        upcoming = schedule_words.runs(timing, _upcoming(obj, _RUNS_SHOWN), obj.now)
        bounds = [(_("Start"), timing.start), (_("End"), timing.end)]
        more = [(word, schedule_words.moment(timing, at)) for word, at in bounds if at is not None]
        if obj.override:
            declared = schedule_words.in_full(timings.declared_timing(obj))
            more.append((_("Overrides the code's"), declared))
        return {
            "why": schedule_status.badge(obj, obj.now).title,
            "is_live": True,
            "facts": [
                (_("Workflow"), obj.workflow_name),
                (_("When"), schedule_words.rule(timing)),
                (_("Time zone"), obj.timezone),
                *more,
                (_("Catch up"), obj.catch_up),
                (_("Overlap"), obj.overlap),
                (_("Queue"), obj.options.get("queue") or _("The workflow's own")),
                (_("Last tick"), self.last_run(obj)),
                (_("Declared"), _("In the code") if obj.declared else _("At run time")),
            ],
            "lists": [(_("Next runs"), upcoming), (_("Arguments"), self._arguments(request, obj))],
            **self._latest_runs(request, obj.name),
        }

    def _arguments(self, request: HttpRequest, row: Schedule) -> list[str]:
        if row.inputs is None or not schedule_access.may_view_payloads(self.admin_site, request):
            return []
        skip = 1 + len(row.options.get("bound", ()))
        shown = named_arguments(
            row.workflow_name, row.inputs, row.serialization, payloads.LONG, skip
        )
        return [format_html("<b>{}</b> <code>{}</code>", name, value.text) for name, value in shown]

    def _latest_runs(self, request: HttpRequest, name: str) -> dict[str, Any]:
        """Finds the runs by id, since ids sort by tick and ``schedule_name`` has no index."""
        if (rows := visible_workflows(self.admin_site, request)) is None:
            return {}
        prefix = ticks.id_prefix(name)
        runs = rows.filter(schedule_name=name)
        fired = runs.filter(pk__range=(f"{prefix}0", f"{prefix}:")).order_by("-pk")[:_RUNS_SHOWN]
        triggered = runs.filter(pk__startswith=ticks.id_prefix(name, triggered=True))
        both = [*fired, *newest_first(triggered)[:_RUNS_SHOWN]]
        return {
            "workflows_title": _("Latest runs"),
            "workflows": sorted(both, key=lambda row: -row.created_at)[:_RUNS_SHOWN],
            "workflows_url": links.workflows(self.admin_site, q=prefix, schedule_name=name),
        }

    @admin.display(description=gettext_lazy("Schedule"))
    def schedule(self, row: Schedule) -> str:
        other = row.workflow_name if row.workflow_name != row.name else ""
        markup = '<span class="dbos-id" title="{0}">{0}</span><small class="dbos-hint">{1}</small>'
        return format_html(markup, row.name, other)

    @admin.display(description=gettext_lazy("Status"))
    def state(self, row: Any) -> str:
        badge = schedule_status.badge(row, row.now)
        return format_html("{}<small>{}</small>", badge.html(), badge.title * (badge.tone == "bad"))

    @admin.display(description=gettext_lazy("When"))
    def expression(self, row: Schedule) -> str:
        timing = row.timing
        notes = [
            row.timezone,
            *schedule_words.period(timing),
            *[_("overridden")] * bool(row.override),
        ]
        is_cron = timing.every is None and timing.at is None
        markup = '<code class="dbos-time">{}</code>' if is_cron else "{}"
        rule = format_html(markup, schedule_words.rule(timing))
        return format_html("{}<small>{}</small>", rule, ", ".join(notes))

    @admin.display(description=gettext_lazy("Next run"))
    def next_run(self, row: Any) -> str:
        return display.relative_time(row.next_tick_at if row.active else None, row.now)

    @admin.display(description=gettext_lazy("Last tick"))
    def last_run(self, row: Any) -> str:
        return display.relative_time(row.last_tick_at, row.now)

    @admin.display(description=gettext_lazy("Policies"))
    def policy(self, row: Schedule) -> str:
        return _("Catch up: %(catch_up)s. Overlap: %(overlap)s.") % vars(row)
