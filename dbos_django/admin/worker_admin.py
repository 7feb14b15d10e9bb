"""Defines the read-only admin for workers, which shows their heartbeats, versions and load."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from ..formatting import megabytes
from ..inspection import workers
from ..status import Status
from . import display, links
from .base import ConsoleAdmin, Summary
from .display import Badge, with_count
from .workflow_list import visible_workflows

# A worker sends a heartbeat every second. After this long without one, it is shown as silent.
_LATE_MS = 5000
_WORKFLOWS_SHOWN = 20
# A worker of an earlier release does not say what it uses.
_NOT_REPORTED = gettext_lazy("Not reported")


def _badge(worker: Any) -> Badge:
    silence = worker.now - worker.heartbeat_at
    if silence >= worker.lease_ms:
        why = _("Its lease has run out. The next worker takes over its work.")
        return Badge(_("Gone"), "bad", why)
    if silence >= _LATE_MS:
        return Badge(_("Silent"), "warn", _("Its heartbeat is late."))
    if worker.stalled_ms >= worker.lease_ms:
        why = _("It has been unable to make progress for %(duration)s.")
        stalled = display.format_duration(worker.stalled_ms)
        return Badge(_("Stalled"), "warn", why % {"duration": stalled})
    if not workers.of_this_app([worker]):
        why = _("It has another APP_NAME, so it runs none of this application's workflows.")
        return Badge(_("Another application"), "quiet", why)
    return Badge(_("Stopping"), "wait") if worker.stopping else Badge(_("Alive"), "good")


def _usage_facts(worker: Any) -> list[tuple[str, str]]:
    if worker.processes is None:
        return [(_("Uses"), str(_NOT_REPORTED))]
    return [
        (_("Processes"), with_count(_("%(count)s, and their supervisor"), worker.processes)),
        (_("Threads"), display.number(worker.threads)),
        (_("Memory"), megabytes(worker.memory)),
        (_("Connections"), display.number(worker.connections)),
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
        return {
            "why": _badge(obj).title,
            "is_live": True,
            "facts": [
                (_("Host"), obj.host),
                (_("Process id"), str(obj.pid)),
                (_("Running"), self.load(obj)),
                *_usage_facts(obj),
                (_("Heartbeat"), self.heartbeat(obj)),
                (_("Started"), self.started(obj)),
                (_("Lease"), display.format_duration(obj.lease_ms)),
                (_("Version"), self.version(obj)),
                (_("Application"), obj.application_name or _("Any")),
                (_("Queues"), self.serves(obj)),
            ],
            "lists": [(_("Workflows that it knows"), sorted(obj.workflow_names))],
            **self._running(request, obj.pk),
        }

    def _running(self, request: HttpRequest, id: str) -> dict[str, Any]:
        if (workflows := visible_workflows(self.admin_site, request)) is None:
            return {}
        own = {"status": Status.PENDING, "executor_id": id}
        found = list(workflows.filter(**own)[: _WORKFLOWS_SHOWN + 1])
        return {
            "workflows_title": _("Running now"),
            "workflows": found[:_WORKFLOWS_SHOWN],
            "has_more_workflows": len(found) > _WORKFLOWS_SHOWN,
            "workflows_url": links.workflows(self.admin_site, **own),
        }

    @admin.display(description=gettext_lazy("Worker"))
    def worker(self, worker: Any) -> str:
        place = _("%(host)s, process %(pid)s") % {"host": worker.host, "pid": worker.pid}
        return format_html('<span class="dbos-id">{}</span><small>{}</small>', worker.pk, place)

    @admin.display(description=gettext_lazy("Status"))
    def state(self, worker: Any) -> str:
        return _badge(worker).html()

    @admin.display(description=gettext_lazy("Running"))
    def load(self, worker: Any) -> str:
        count = worker.running
        return with_count(ngettext("%(count)s workflow", "%(count)s workflows", count), count)

    @admin.display(description=gettext_lazy("Uses"))
    def uses(self, worker: Any) -> str:
        if worker.processes is None:
            return str(_NOT_REPORTED)
        opened, processes, threads = worker.connections, worker.processes, worker.threads
        return format_html(
            '<span class="dbos-time">{}, {}</span><small>{}, {}</small>',
            megabytes(worker.memory),
            with_count(ngettext("%(count)s connection", "%(count)s connections", opened), opened),
            with_count(ngettext("%(count)s process", "%(count)s processes", processes), processes),
            with_count(ngettext("%(count)s thread", "%(count)s threads", threads), threads),
        )

    @admin.display(description=gettext_lazy("Queues"))
    def serves(self, worker: Any) -> str:
        return _("All") if worker.queues is None else ", ".join(worker.queues)

    @admin.display(description=gettext_lazy("Version"))
    def version(self, worker: Any) -> str:
        return worker.application_version or _("Any")

    @admin.display(description=gettext_lazy("Heartbeat"))
    def heartbeat(self, worker: Any) -> str:
        return display.relative_time(worker.heartbeat_at, worker.now)

    @admin.display(description=gettext_lazy("Started"))
    def started(self, worker: Any) -> str:
        return display.relative_time(worker.started_at, worker.now)
