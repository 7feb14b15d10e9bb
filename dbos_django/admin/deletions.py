"""Reads from the admin's log who deleted a workflow, and why. Nothing else is left of it."""

from typing import Any

from django.contrib.admin.models import DELETION, LogEntry
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext as _

from ..formatting import stamp
from ..models import WorkflowStatus
from ..serialization.text import is_clean
from .base import ConsoleAdmin


def _entries(admin: ConsoleAdmin, request: HttpRequest) -> QuerySet[LogEntry]:
    found = LogEntry.objects.filter(content_type=admin.content_type(), action_flag=DELETION)
    # Nobody can tell any more whether a project's ``get_queryset`` would have hidden the workflow.
    if admin.get_queryset(request).query.where != WorkflowStatus.objects.of_this_app().query.where:
        found = found.filter(user__pk=str(request.user.pk))
    return found.select_related("user").order_by("-pk")


def note(admin: ConsoleAdmin, request: HttpRequest, id: str) -> str:
    """Says who deleted the workflow with this id. It is empty if the log does not know."""
    entry = _entries(admin, request).filter(object_id=id).first() if is_clean(id) else None
    if entry is None:
        return ""
    return _("%(user)s deleted “%(id)s” at %(time)s. The log says: %(entry)s") % {
        "user": entry.user.get_username(),
        "id": id,
        "time": stamp(entry.action_time.astimezone(timezone.get_current_timezone())),
        "entry": entry.get_change_message(),
    }


def context(admin: ConsoleAdmin, request: HttpRequest) -> dict[str, Any]:
    """Returns the context for the page that lists deleted workflows."""
    entries, query = _entries(admin, request), request.GET.get("q", "").strip()
    found = entries.filter(object_id__startswith=query) if is_clean(query) else entries.none()
    page = Paginator(found, 100).get_page(request.GET.get("p"))
    return {"title": _("Deleted workflows"), "query": query, "entries": page}
