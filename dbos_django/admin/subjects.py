"""Links between workflows and the model instances that they are about."""

from contextlib import suppress
from typing import Any, NamedTuple

from django.apps import apps
from django.contrib.admin import AdminSite
from django.db.models import Model
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.utils.text import capfirst

from ..arguments import subject_key
from ..errors import InvalidArgument, WorkflowNotFound
from ..features.handles import Handle
from ..models import WorkflowStatus
from ..status import Status
from . import links, words
from .base import ModelAdmin
from .listing import COLUMNS, newest_first

_LISTED = 20


class Link(NamedTuple):
    text: str
    url: str | None


def _split(key: str) -> tuple[type[Model] | None, str]:
    name, _, pk = key.partition(":")
    try:
        return apps.get_model(name), pk
    except (LookupError, ValueError):
        return None, pk


def label(key: str) -> str:
    """The instance is not loaded: it may be gone, or the user may not be allowed to see it."""
    model, pk = _split(key)
    return f"{capfirst(model._meta.verbose_name)} {pk}" if model else key


def link(site: AdminSite, request: HttpRequest, key: str) -> Link:
    model, pk = _split(key)
    visible = model and links.may_see(site, request, model)
    return Link(label(key), links.url(site, model, "change", pk) if model and visible else None)


def visible_workflows(site: AdminSite, request: HttpRequest) -> Any:
    """What the user could see in this site's workflow list, or None."""
    if not links.may_see(site, request, WorkflowStatus):
        return None
    return site.get_model_admin(WorkflowStatus).get_queryset(request).only(*COLUMNS)


class WorkflowsMixin(ModelAdmin):
    """Lists an object's workflows on its own admin page. Put it before ``ModelAdmin``."""

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        response = super().render_change_form(request, context, *args, **kwargs)
        workflows, obj = visible_workflows(self.admin_site, request), context.get("original")
        if workflows is None or obj is None or not isinstance(response, TemplateResponse):
            return response
        try:
            key = subject_key(obj)
        except InvalidArgument:  # Then no workflow can be about it.
            return response
        rows = list(newest_first(workflows.about(obj))[: _LISTED + 1])
        for row in rows:
            if row.status != Status.SUCCESS:
                with suppress(WorkflowNotFound):
                    row.why = Handle(row.pk).why()
        # Extending whichever template was chosen keeps the project's own changes to the page.
        response.context_data = (response.context_data or {}) | {
            "dbos_parent": response.resolve_template(response.template_name),
            "dbos_workflows": rows[:_LISTED],
            "dbos_has_more": len(rows) > _LISTED,
            "dbos_list_url": links.workflows(self.admin_site, q=key),
            "dbos_now": words.now(),
        }
        response.template_name = "admin/dbos_django/subject.html"
        return response
