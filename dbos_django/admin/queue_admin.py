"""Defines the admin for queues, which shows their load, pauses them and changes their limits."""

from functools import cached_property
from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join

from ..engine.definitions import declared_queues
from ..features.queues import run_time
from ..features.queues.run_time import QueueInfo
from ..inspection import clock, queue_stats
from ..models import QueueState, WorkflowStatus
from ..status import Status
from ..wording import translated
from . import display, links
from .action_admin import ActionAdmin, bulk_action, permission_check
from .actions import Action, ActionResult, PauseAction, ReasonForm, ResumeAction
from .base import Summary
from .workflow_list import visible_workflows

#: A queue's page names this many running workflows, and as many queued ones.
_SHOWN = 10
_LABELS = {
    "concurrency": "Concurrency",
    "worker_concurrency": "Worker concurrency",
    "rate_limit": "Rate",
    "partition_concurrency": "Partition concurrency",
    "partition_rate_limit": "Partition rate",
}


def _as_form_text(limit: int | tuple[int, float] | None) -> str:
    return f"{limit[0]}/{limit[1]:.15g}" if isinstance(limit, tuple) else str(limit or "")


def _describe_limits(queue: QueueInfo) -> list[tuple[str, str]]:
    found = []
    for key, label in _LABELS.items():
        limit, changed = getattr(queue, key), key in queue.overridden and queue.declared
        if isinstance(limit, tuple):
            limit = f"{limit[0]:,} in {display.format_duration(round(limit[1] * 1000))}"
        if limit or changed:
            found.append((label, f"{limit or 'none'}{' (changed here)' * changed}"))
    return found


class Pause(PauseAction):
    """This action pauses queues."""

    codename, call = "pause_queue", run_time.pause
    effect = (
        "Workers stop claiming from the queue. Running workflows continue until they end or wait."
    )


class Resume(ResumeAction):
    """This action resumes paused queues."""

    codename, call = "pause_queue", run_time.resume
    effect = "Workers claim from the queue again, within its limits."


class RateField(forms.RegexField):
    """This field takes a rate limit written as starts/seconds."""

    def __init__(self, label: str) -> None:
        super().__init__(
            r"^\d{1,9} */ *\d{1,9}(\.\d{1,3})?$",
            required=False,
            strip=True,
            label=label,
            help_text="Starts/seconds, such as 100/60.",
            error_messages={"invalid": "Write it as starts/seconds, such as 100/60."},
        )

    def clean(self, value: Any) -> tuple[int, float] | None:
        count, _, period = super().clean(value).partition("/")
        return (int(count), float(period)) if count else None


def _count_field(key: str) -> forms.IntegerField:
    return forms.IntegerField(required=False, min_value=1, label=_LABELS[key])


class LimitsForm(ReasonForm):
    """This form has a field for each limit of a queue."""

    concurrency = _count_field("concurrency")
    worker_concurrency = _count_field("worker_concurrency")
    rate_limit = RateField(_LABELS["rate_limit"])
    partition_concurrency = _count_field("partition_concurrency")
    partition_rate_limit = RateField(_LABELS["partition_rate_limit"])


class ChangeLimits(Action[QueueState]):
    """This action overrides the limits that the code declares."""

    name, label, codename = "limits", "Change the limits of", "change_queue"
    button = "Change limits"
    effect = "The new limits stay in force across restarts and deploys."
    form_class = LimitsForm

    @cached_property
    def common_limits(self) -> dict[str, str]:
        """The limits that have the same value on all the chosen queues."""
        known = [queue for queue in run_time.list() if queue.name in self.ids]
        values = {key: {_as_form_text(getattr(queue, key)) for queue in known} for key in _LABELS}
        return {key: "".join(found) for key, found in values.items() if len(found) <= 1}

    def initial(self) -> dict[str, Any]:
        return self.common_limits

    def form(self, data: Any = None, initial: Any = None) -> ReasonForm:
        form = super().form(data, initial)
        for key in _LABELS:
            empty = "No limit" if key in self.common_limits else "Each keeps its own"
            form.fields[key].widget.attrs["placeholder"] = empty
        return form

    def apply(self, data: dict[str, Any]) -> ActionResult:
        entries = {}
        given = [
            k for k in _LABELS if k in self.request.POST and (data[k] or k in self.common_limits)
        ]
        for queue in map(run_time.get, self.ids):
            # Override only the limits that changed, so that the others still follow the code.
            changes: Any = {key: data[key] for key in given if data[key] != getattr(queue, key)}
            if changes:
                run_time.update(queue.name, **changes)
                summary = ", ".join(
                    f"{key} to {_as_form_text(v) or 'none'}" for key, v in changes.items()
                )
                entries[queue.name] = f"Set {summary}."
        return ActionResult(self.result("Changed the limits of", list(entries)).message, entries)


class ResetLimits(Action[QueueState]):
    """This action removes the overrides, so that the declared limits apply again."""

    name, label, codename = "reset", "Reset the limits of", "change_queue"
    button = "Reset limits"
    effect = "The limits in the code apply again."
    exclusion = "Only a declared queue whose limits have been changed can be reset."

    @classmethod
    def applies(cls, obj: QueueState) -> bool:
        return obj.declared is not None and bool(obj.overrides)

    def apply(self, data: dict[str, Any]) -> ActionResult:
        for name in self.ids:
            run_time.reset(name)
        message = self.result("Reset the limits of").message
        return ActionResult(message, dict.fromkeys(self.ids, "Reset the limits."))


class QueueAdmin(ActionAdmin):
    """This model admin lists the queues, including those that have no row yet."""

    list_display = [
        "name",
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
        badge = display.Badge("Paused", "warn") if obj.paused else display.Badge("Open", "good")
        return Summary(obj.name, self.url("change", obj.name), badge, "")

    def details(self, request: HttpRequest, obj: Any) -> dict[str, Any]:
        workflows = visible_workflows(self.admin_site, request)
        return {
            "badge": display.queue_badge(obj.stats),
            "why": display.queue_problem(obj.stats),
            "is_live": True,
            "facts": [
                ("Queued", self.waiting(obj)),
                ("Oldest wait", self.oldest_wait(obj)),
                ("Running", self.running(obj)),
                ("Workers", self.workers(obj)),
                ("Declared", "In the code" if obj.info.declared else "At run time"),
                *(_describe_limits(obj.info) or [("Limits", "None")]),
            ],
            "lists": [("Its workers", obj.stats.workers)],
            **({} if workflows is None else self._current_workflows(workflows, obj.name)),
        }

    def _current_workflows(self, workflows: QuerySet[Any], name: str) -> dict[str, Any]:
        running = list(workflows.filter(status=Status.PENDING, queue_name=name)[: _SHOWN + 1])
        queued = list(queue_stats.enqueued(workflows, name)[: _SHOWN + 1])
        return {
            "workflows_title": "Running and queued workflows",
            "workflows": [*running[:_SHOWN], *queued[:_SHOWN]],
            "has_more_workflows": max(len(running), len(queued)) > _SHOWN,
            "workflows_url": links.workflows(self.admin_site, status="live", queue_name=name),
        }

    def _count_link(self, queue: Any, status: Status, count: str) -> str:
        if count == "0" or not self.admin_site.is_registered(WorkflowStatus):
            return count
        url = links.workflows(self.admin_site, status=status, queue_name=queue.name)
        return format_html('<a href="{}">{}</a>', url, count)

    @admin.display(description="Status")
    def state(self, queue: Any) -> str:
        badge, problem = display.queue_badge(queue.stats), display.queue_problem(queue.stats)
        return format_html("{}<small>{}</small>", badge.html(), problem)

    @admin.display(description="Queued")
    def waiting(self, queue: Any) -> str:
        return self._count_link(queue, Status.ENQUEUED, display.queue_depth(queue.stats))

    @admin.display(description="Oldest wait")
    def oldest_wait(self, queue: Any) -> str:
        return display.format_duration(queue.stats.oldest_wait_ms)

    @admin.display(description="Running")
    def running(self, queue: Any) -> str:
        return self._count_link(queue, Status.PENDING, f"{queue.stats.running:,}")

    @admin.display(description="Workers")
    def workers(self, queue: Any) -> str:
        return str(len(queue.stats.workers))

    @admin.display(description="Limits")
    def current_limits(self, queue: Any) -> str:
        found = _describe_limits(queue.info)
        return format_html_join("", "<div>{}: {}</div>", found) or display.EMPTY
