"""Defines the read-only admin for workers, which shows their heartbeats, versions and load."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html

from ..formatting import counted, megabytes
from ..status import Status
from . import display
from .base import ConsoleAdmin, Summary
from .display import Badge
from .workflow_list import visible_workflows

# A worker sends a heartbeat every second. After this long without one, it is shown as silent.
_LATE_MS = 5000
# A worker of an earlier release does not say what it uses.
_NOT_REPORTED = "Not reported"


def _badge(worker: Any) -> Badge:
    silence = worker.now - worker.heartbeat_at
    if silence >= worker.lease_ms:
        return Badge("Gone", "bad", "Its lease has run out. The next worker takes over its work.")
    if silence >= _LATE_MS:
        return Badge("Silent", "warn", "Its heartbeat is late.")
    if worker.stalled_ms >= worker.lease_ms:
        stalled = display.format_duration(worker.stalled_ms)
        return Badge("Stalled", "warn", f"It has been unable to make progress for {stalled}.")
    return Badge("Stopping", "wait") if worker.stopping else Badge("Alive", "good")


def _usage_facts(worker: Any) -> list[tuple[str, str]]:
    if worker.processes is None:
        return [("Uses", _NOT_REPORTED)]
    return [
        ("Processes", f"{worker.processes}, and their supervisor"),
        ("Threads", f"{worker.threads:,}"),
        ("Memory", megabytes(worker.memory)),
        ("Connections", f"{worker.connections:,}"),
    ]


class WorkerAdmin(ConsoleAdmin):
    """This model admin lists the workers. It cannot start or stop them."""

    list_display = ["worker", "state", "load", "uses", "serves", "version", "heartbeat", "started"]
    ordering = ["host", "started_at"]
    search_fields = ["id", "host", "application_version"]
    actions = []

    def summary(self, obj: Any) -> Summary:
        return Summary(obj.pk, self.url("change", obj.pk), _badge(obj), obj.host)

    def details(self, request: HttpRequest, obj: Any) -> dict[str, Any]:
        workflows = visible_workflows(self.admin_site, request)
        return {
            "why": _badge(obj).title,
            "is_live": True,
            "facts": [
                ("Host", obj.host),
                ("Process id", str(obj.pid)),
                ("Running", self.load(obj)),
                *_usage_facts(obj),
                ("Heartbeat", self.heartbeat(obj)),
                ("Started", self.started(obj)),
                ("Lease", display.format_duration(obj.lease_ms)),
                ("Version", self.version(obj)),
                ("Application", obj.application_name or "Any"),
                ("Queues", self.serves(obj)),
            ],
            "lists": [("Workflows that it knows", sorted(obj.workflow_names))],
            "workflows_title": workflows is not None and "Running now",
            "workflows": workflows is not None
            and workflows.filter(status=Status.PENDING, executor_id=obj.pk)[:20],
        }

    @admin.display(description="Worker")
    def worker(self, worker: Any) -> str:
        markup = '<span class="dbos-id">{}</span><small>{}, process {}</small>'
        return format_html(markup, worker.pk, worker.host, worker.pid)

    @admin.display(description="Status")
    def state(self, worker: Any) -> str:
        return _badge(worker).html()

    @admin.display(description="Running")
    def load(self, worker: Any) -> str:
        return counted(worker.running, "workflow")

    @admin.display(description="Uses")
    def uses(self, worker: Any) -> str:
        if worker.processes is None:
            return _NOT_REPORTED
        return format_html(
            '<span class="dbos-time">{}, {}</span><small>{}, {}</small>',
            megabytes(worker.memory),
            counted(worker.connections, "connection"),
            "1 process" if worker.processes == 1 else f"{worker.processes} processes",
            counted(worker.threads, "thread"),
        )

    @admin.display(description="Queues")
    def serves(self, worker: Any) -> str:
        return "All" if worker.queues is None else ", ".join(worker.queues)

    @admin.display(description="Version")
    def version(self, worker: Any) -> str:
        return worker.application_version or "Any"

    @admin.display(description="Heartbeat")
    def heartbeat(self, worker: Any) -> str:
        return display.relative_time(worker.heartbeat_at, worker.now)

    @admin.display(description="Started")
    def started(self, worker: Any) -> str:
        return display.relative_time(worker.started_at, worker.now)
