"""Defines the read-only admin for workers, which shows their heartbeats, versions and load."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html

from ..status import Status
from . import display
from .base import ConsoleAdmin, Summary
from .display import Badge
from .workflow_list import visible_workflows

# A worker sends a heartbeat every second. After this long without one, it is shown as silent.
_LATE_MS = 5000


def _badge(worker: Any) -> Badge:
    silence = worker.now - worker.heartbeat_at
    if silence >= worker.lease_ms:
        return Badge("Gone", "bad", "Its lease has run out. The next worker takes over its work.")
    if silence >= _LATE_MS:
        return Badge("Silent", "warn", "Its heartbeat is late.")
    if worker.stalled_ms >= worker.lease_ms:
        return Badge(
            "Stalled", "warn", f"A loop is stuck for {display.format_duration(worker.stalled_ms)}."
        )
    return Badge("Stopping", "wait") if worker.stopping else Badge("Alive", "good")


class WorkerAdmin(ConsoleAdmin):
    """This model admin lists the workers. It cannot start or stop them."""

    list_display = ["worker", "state", "load", "serves", "version", "heartbeat", "started"]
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
                ("Process", str(obj.pid)),
                ("Load", self.load(obj)),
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

    @admin.display(description="Load")
    def load(self, worker: Any) -> str:
        markup = (
            '<span class="dbos-time"><progress value="{0}" max="{1}"></progress> {0} of {1}</span>'
        )
        return format_html(markup, worker.running, worker.concurrency)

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
