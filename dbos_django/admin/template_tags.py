"""Defines the tags and filters that the console's templates load as ``dbos_admin``."""

from typing import Any

from django import template
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.translation import gettext as _

from ..models import WorkflowStatus
from ..status import BUILT_IN
from . import display, links, step_words, subject_links

register = template.Library()

register.filter("span", display.format_duration)
register.filter("moment", display.format_time)
register.filter("relative", display.relative_time)
register.filter("share", display.share)
register.filter("hint", display.hint)
register.filter("explained", display.explained)
register.filter("queue_badge", lambda queue: display.queue_badge(queue).html())
register.filter("queue_depth", display.queue_depth)
register.filter("queue_problem", display.queue_problem)
register.filter("quoted", links.quote)

_TABS = ["WorkflowStatus", "QueueState", "Schedule", "Worker"]


@register.filter
def thousands(count: int) -> str:
    return display.number(count)


@register.filter
def step_name(name: str) -> str:
    """Returns the name of one of the project's steps as it is, and a built-in call in words."""
    return step_words.title(name) if name.startswith(BUILT_IN) else name


@register.filter
def any_truncated(arguments: list[Any]) -> bool:
    return any(argument.value.is_truncated for argument in arguments)


@register.filter
def status_badge(row: WorkflowStatus) -> str:
    return display.badge(row).html()


@register.simple_tag(takes_context=True)
def workflow_url(context: Any, id: str) -> str:
    return _reverse(context, "change", links.quote(id))


@register.simple_tag(takes_context=True)
def payload_url(context: Any, id: str) -> str:
    return _reverse(context, "payload", links.quote(id))


@register.simple_tag(takes_context=True)
def linked(context: Any, text: str) -> str:
    """Renders a preview's text, with each reference to a model instance as a link."""
    return subject_links.linked(context["console_site"], context.request, text)


def _reverse(context: Any, view: str, *args: str) -> str:
    name = f"admin:dbos_django_workflowstatus_{view}"
    return reverse(name, args=args, current_app=context.request.current_app)


@register.inclusion_tag("admin/dbos_django/parts/tabs.html", takes_context=True)
def console_tabs(context: Any, current: str = "") -> dict[str, Any]:
    """Renders a tab for each of the console's pages that the user may see."""
    apps = [app for app in context["available_apps"] if app["app_label"] == "dbos_django"]
    models = {m["object_name"]: m for app in apps for m in app["models"] if m["admin_url"]}
    tabs = [(key, models[key]["name"], models[key]["admin_url"]) for key in _TABS if key in models]
    if "WorkflowStatus" in models:
        tabs.insert(0, ("Overview", _("Overview"), _reverse(context, "overview")))
        tabs.insert(2, ("Functions", _("Functions"), _reverse(context, "functions")))
    return {"tabs": tabs, "current": current}


@register.simple_tag
def console_filter(changelist: Any, spec: Any) -> str:
    """Renders one of a list's filters. A theme's own template would need the theme's scripts."""
    name = spec.template
    if name == "admin/filter.html":
        name = "admin/dbos_django/parts/filter.html"
    values = {"title": spec.title, "choices": list(spec.choices(changelist)), "spec": spec}
    return render_to_string(name, values)


@register.simple_tag
def page_links(changelist: Any) -> list[tuple[object, str | None]]:
    """Returns a list's page numbers. The current page and the gaps have no URL."""
    numbers = changelist.paginator.get_elided_page_range(changelist.page_num)
    unlinked = (changelist.page_num, changelist.paginator.ELLIPSIS)
    return [(n, None if n in unlinked else changelist.get_query_string({"p": n})) for n in numbers]
