"""Defines the mixin that shows workflows on the admin pages of a project's own models."""

from typing import Any

from django.apps import apps
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse

from ..arguments import subject_key
from ..errors import InvalidArgument
from ..inspection import clock
from ..status import INBOX_APP, LIVE, Status
from . import display, links
from .base import ModelAdmin
from .workflow_list import newest_first, visible_workflows

_LISTED = 20


class WorkflowsMixin(ModelAdmin):
    """This mixin lists an object's workflows on its admin page. Put it before ``ModelAdmin``."""

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        response = super().render_change_form(request, context, *args, **kwargs)
        workflows, obj = visible_workflows(self.admin_site, request), context.get("original")
        if obj is None or not isinstance(response, TemplateResponse):
            return response
        try:
            key = subject_key(obj)
        except InvalidArgument:  # This object cannot be the subject of a workflow.
            return response
        # Extending whichever template was chosen keeps the project's own changes to the page.
        response.context_data = (response.context_data or {}) | {
            "dbos_parent": response.resolve_template(response.template_name),
            "dbos_has_inbox": apps.is_installed(INBOX_APP),
        }
        response.template_name = "admin/dbos_django/subject.html"
        if workflows is None:
            return response
        rows = list(newest_first(workflows.about(obj))[: _LISTED + 1])
        for row in rows:
            if row.status not in (*LIVE, Status.SUCCESS):  # The template explains the live ones.
                row.why = display.why(row)
        response.context_data |= {
            "dbos_workflows": rows[:_LISTED],
            "dbos_has_more": len(rows) > _LISTED,
            "dbos_list_url": links.workflows(self.admin_site, q=key),
            "dbos_now": clock.now(),
        }
        return response
