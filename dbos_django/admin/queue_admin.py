"""Defines the admin for queues, which shows their load and their limits."""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ..engine.definitions import declared_queues
from ..features.queues import run_time
from ..features.queues.run_time import QueueInfo
from ..inspection import clock, queue_stats
from ..models import QueueState, WorkflowStatus
from ..status import Status
from ..wording import translated
from . import display, links
from .action_admin import ActionAdmin, bulk_action, permission_check
from .base import Summary
from .queue_actions import LIMIT_LABELS, ChangeLimits, Pause, ResetLimits, Resume
from .workflow_list import visible_workflows

#: A queue's page names this many running workflows, and as many queued ones.
_SHOWN = 10


def _describe_limits(queue: QueueInfo) -> list[tuple[object, str]]:
    found: list[tuple[object, str]] = []
    for key, label in LIMIT_LABELS.items():
        limit, changed = getattr(queue, key), key in queue.overridden and queue.declared
        if isinstance(limit, tuple):
            period = display.format_duration(round(limit[1] * 1000))
            limit = display.with_count(_("%(count)s in %(duration)s"), limit[0], duration=period)
        if changed:
            found.append((label, _("%(limit)s (changed here)") % {"limit": limit or _("none")}))
        elif limit:
            found.append((label, str(limit)))
    return found


class QueueAdmin(ActionAdmin):
    """This model admin lists the queues, including those that have no row yet."""

    list_display = [
        "title",
        "state",
        "waiting",
        "oldest_wait",
        "running",
        "workers",
        "current_limits",
    ]
    ordering = ["name"]
    search_fields = ["name"]

    action_classes = [Pause, Resume, ChangeLimits, ResetLimits]
    actions = ["pause", "resume", "limits", "reset"]
    pause, has_pause_permission = bulk_action(Pause), permission_check(Pause)
    resume, has_resume_permission = bulk_action(Resume), permission_check(Resume)
    limits, has_limits_permission = bulk_action(ChangeLimits), permission_check(ChangeLimits)
    reset, has_reset_permission = bulk_action(ResetLimits), permission_check(ResetLimits)

    def unstored(self) -> list[Any]:
        names = {*declared_queues(), *queue_stats.nonempty_queues()}
        names -= set(QueueState.objects.filter(name__in=names).values_list("name", flat=True))
        return [
            QueueState(name=name, declared=declared_queues().get(name), overrides={}, paused=False)
            for name in sorted(names)
        ]

    def prepare(self, objects: list[Any]) -> None:
        with translated():
            stats = queue_stats.read(clock.now(), [queue.name for queue in objects])
        infos = {info.name: info for info in run_time.list()}
        for queue in objects:
            queue.stats = stats[queue.name]
            # A queue that only exists as a name on workflows has no limits.
            queue.info = infos.get(queue.name) or QueueInfo(
                name=queue.name, paused=False, declared=False, overridden=()
            )

    def summary(self, obj: Any) -> Summary:
        limits = " · ".join(f"{label}: {value}" for label, value in _describe_limits(obj.info))
        badge = display.queue_badge(obj.stats)
        return Summary(obj.name, self.url("change", obj.name), badge, limits)

    def details(self, request: HttpRequest, obj: Any) -> dict[str, Any]:
        workflows = visible_workflows(self.admin_site, request)
        return {
            "why": display.queue_problem(obj.stats),
            "is_live": True,
            "facts": [
                (_("Queued"), self.waiting(obj)),
                (_("Oldest wait"), self.oldest_wait(obj)),
                (_("Running"), self.running(obj)),
                (_("Workers"), self.workers(obj)),
                (_("Declared"), _("In the code") if obj.info.declared else _("At run time")),
                *(_describe_limits(obj.info) or [(_("Limits"), _("None"))]),
            ],
            "lists": [(_("Its workers"), obj.stats.workers)],
            **({} if workflows is None else self._current_workflows(workflows, obj.name)),
        }

    def _current_workflows(self, workflows: QuerySet[Any], name: str) -> dict[str, Any]:
        running = list(workflows.filter(status=Status.PENDING, queue_name=name)[: _SHOWN + 1])
        queued = list(queue_stats.enqueued(workflows, name)[: _SHOWN + 1])
        return {
            "workflows_title": _("Running and queued workflows"),
            "workflows": [*running[:_SHOWN], *queued[:_SHOWN]],
            "has_more_workflows": max(len(running), len(queued)) > _SHOWN,
            "workflows_url": links.workflows(self.admin_site, status="live", queue_name=name),
        }

    def _count_link(self, queue: Any, status: Status, count: str) -> str:
        if count == "0" or not self.admin_site.is_registered(WorkflowStatus):
            return count
        url = links.workflows(self.admin_site, status=status, queue_name=queue.name)
        return format_html('<a href="{}">{}</a>', url, count)

    @admin.display(description=gettext_lazy("Queue"))
    def title(self, queue: QueueState) -> str:
        return format_html('<span class="dbos-id" title="{0}">{0}</span>', queue.name)

    @admin.display(description=gettext_lazy("Status"))
    def state(self, queue: Any) -> str:
        badge, problem = display.queue_badge(queue.stats), display.queue_problem(queue.stats)
        return format_html("{}<small>{}</small>", badge.html(), problem)

    @admin.display(description=gettext_lazy("Queued"))
    def waiting(self, queue: Any) -> str:
        return self._count_link(queue, Status.ENQUEUED, display.queue_depth(queue.stats))

    @admin.display(description=gettext_lazy("Oldest wait"))
    def oldest_wait(self, queue: Any) -> str:
        return display.format_duration(queue.stats.oldest_wait_ms)

    @admin.display(description=gettext_lazy("Running"))
    def running(self, queue: Any) -> str:
        return self._count_link(queue, Status.PENDING, display.number(queue.stats.running))

    @admin.display(description=gettext_lazy("Workers"))
    def workers(self, queue: Any) -> str:
        return str(len(queue.stats.workers))

    @admin.display(description=gettext_lazy("Limits"))
    def current_limits(self, queue: Any) -> str:
        found = _describe_limits(queue.info)
        return format_html_join("", "<div>{}: {}</div>", found) or display.EMPTY
