"""Defines the admin for workflows, which ties together their list, pages and actions."""

from collections.abc import Callable
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.translation import gettext_lazy as _

from ..inspection import export
from ..models import WorkflowStatus
from . import (
    deletions,
    display,
    filters,
    function_page,
    links,
    overview,
    search,
    start_page,
    stored_values,
    subject_links,
    workflow_page,
)
from .action_admin import ActionAdmin, bulk_action, non_atomic, permission_check
from .base import Summary
from .fork_and_rewind import Fork, Rewind
from .position_filter import PositionFilter
from .retry_action import Retry
from .workflow_actions import Cancel, Delete, Release, Resume, Send
from .workflow_list import LINK_FILTERS, LIST_COLUMNS, WorkflowList, newest_first


class WorkflowAdmin(ActionAdmin):
    """This model admin serves the workflow list, the overview and the page of each workflow."""

    list_display = ["workflow", "state", "about", "queue", "created", "took"]
    list_filter = [
        PositionFilter,
        filters.StatusFilter,
        filters.NameFilter,
        filters.QueueFilter,
        filters.VersionFilter,
        filters.TimeFilter,
        filters.AttributeFilter,
    ]
    lookups = frozenset(
        ["status", "name", "queue_name", "application_version", "attribute", "at", *LINK_FILTERS]
    ) | set(filters.TimeForm.base_fields)
    list_per_page = 50
    search_fields = ["^workflow_uuid"]
    search_help_text = search.HELP
    detail_template = "workflow.html"

    action_classes = [Retry, Resume, Release, Send, Fork, Rewind, Cancel, Delete]
    actions = ["retry", "cancel", "resume", "fork", "rewind", "release", "send", "delete_selected"]
    retry, has_retry_permission = bulk_action(Retry), permission_check(Retry)
    cancel, has_cancel_permission = bulk_action(Cancel), permission_check(Cancel)
    resume, has_resume_permission = bulk_action(Resume), permission_check(Resume)
    fork, has_fork_permission = bulk_action(Fork), permission_check(Fork)
    rewind, has_rewind_permission = bulk_action(Rewind), permission_check(Rewind)
    release, has_release_permission = bulk_action(Release), permission_check(Release)
    send, has_send_permission = bulk_action(Send), permission_check(Send)
    delete_selected, has_delete_permission = bulk_action(Delete), permission_check(Delete)

    def has_payloads_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perm("dbos_django.view_payloads")

    def has_start_permission(self, request: HttpRequest, name: str | None = None) -> bool:
        """``name`` is that of a workflow function. With None, it asks about starting any at all."""
        return request.user.has_perm("dbos_django.start_workflow")

    def get_queryset(self, request: HttpRequest) -> QuerySet[WorkflowStatus]:
        return WorkflowStatus.objects.of_this_app()

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[WorkflowList]:
        return WorkflowList

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        term = search_term.strip()
        return queryset.filter(search.condition(self.admin_site, term)) if term else queryset, False

    def for_action(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return newest_first(queryset.only(*LIST_COLUMNS))

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("overview/", "overview", self.overview_view),
            self.route("functions/", "functions", self.functions_view),
            self.route("function/", "function", self.function_view),
            non_atomic(self.route("start/", "start", self.start_view)),
            self.route("deleted/", "deleted", self.deleted_view),
            self.route("<path:object_id>/payload/", "payload", self.payload_view),
            self.route("<path:object_id>/download/", "download", self.download_view),
            *super().get_urls(),
        ]

    def overview_view(self, request: HttpRequest) -> HttpResponse:
        return self._page_for_viewers(request, "overview.html", overview.context)

    def functions_view(self, request: HttpRequest) -> HttpResponse:
        return self._page_for_viewers(request, "functions.html", function_page.list_context)

    def function_view(self, request: HttpRequest) -> HttpResponse:
        return self._page_for_viewers(request, "function.html", function_page.context)

    def start_view(self, request: HttpRequest) -> HttpResponse:
        return start_page.respond(self, request)

    def deleted_view(self, request: HttpRequest) -> HttpResponse:
        return self._page_for_viewers(request, "deleted.html", deletions.context)

    def _page_for_viewers(
        self, request: HttpRequest, template: str, context: Callable[..., dict[str, Any]]
    ) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        return self.page(request, template, context(self, request))

    def find(self, request: HttpRequest, object_id: str) -> Any:
        row = super().find(request, object_id)
        if row is None and (note := deletions.note(self, request, links.unquote(object_id))):
            messages.info(request, note)
        return row

    def payload_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        row = self._with_payloads(request, object_id)
        if "download" in request.GET:
            return stored_values.download(row, request.GET)
        return self.page(request, "payload.html", stored_values.page_context(row, request.GET))

    def download_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        row = self._with_payloads(request, object_id)
        if row.redacted_at is not None:
            raise Http404
        response = JsonResponse(export.export(row.pk), json_dumps_params={"indent": 1})
        return stored_values.as_file(response, row.pk)

    def _with_payloads(self, request: HttpRequest, object_id: str) -> WorkflowStatus:
        """Returns the workflow, if the user may see its inputs and results."""
        row: WorkflowStatus | None = self.find(request, object_id)
        if not self.has_payloads_permission(request, row):
            raise PermissionDenied
        if row is None:
            raise Http404
        return row

    def details(self, request: HttpRequest, obj: WorkflowStatus) -> dict[str, Any]:
        return workflow_page.context(self, request, obj)

    def prepare(self, objects: list[Any]) -> None:
        super().prepare(display.explained(objects))
        undos = WorkflowStatus.objects.only("status", "reason").in_bulk(
            [row.undo_id for row in objects if row.undo_id]
        )
        for row in objects:
            row.undo_tag = row.undo_id and display.undo_badge(undos.get(row.undo_id)).label.lower()

    def summary(self, obj: WorkflowStatus) -> Summary:
        note = " · ".join(filter(None, [obj.name, display.hint(obj)]))
        return Summary(obj.pk, self.url("change", obj.pk), display.badge(obj), note)

    @admin.display(description=_("Workflow"))
    def workflow(self, row: WorkflowStatus) -> str:
        markup = '<span class="dbos-id" title="{0}">{0}</span><small>{1}</small>'
        return format_html(markup, row.pk, row.name or "")

    @admin.display(description=_("Status"))
    def state(self, row: Any) -> str:
        # The original has ``was_forked_from``, and its copy has ``forked_from``.
        tags = [row.was_forked_from and _("forked"), row.forked_from and _("a fork"), row.undo_tag]
        return format_html(
            '{0} <span class="dbos-tags">{1}</span>'
            '<small class="dbos-hint" title="{2}">{2}</small>',
            display.badge(row).html(),
            " · ".join(str(tag) for tag in tags if tag),
            display.hint(row),
        )

    @admin.display(description=_("About"))
    def about(self, row: WorkflowStatus) -> str:
        keys = row.subjects or []
        more = f" +{len(keys) - 1}" if len(keys) > 1 else ""
        return f"{subject_links.label(keys[0])}{more}" if keys else display.EMPTY

    @admin.display(description=_("Queue"))
    def queue(self, row: WorkflowStatus) -> str:
        key = row.queue_partition_key or ""
        return format_html("{}<small>{}</small>", row.queue_name or "", key)

    @admin.display(description=_("Created"))
    def created(self, row: Any) -> str:
        return display.relative_time(row.created_at, row.now)

    @admin.display(description=_("Took"))
    def took(self, row: WorkflowStatus) -> str:
        return display.format_duration(row.completed_at and row.completed_at - row.created_at)
