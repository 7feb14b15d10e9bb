"""The inbox's template tags."""

from functools import partial
from typing import Any

from django import template
from django.urls import NoReverseMatch, reverse
from django.utils.http import urlencode

from .. import pages, people
from ..models import Assignment, for_user

register = template.Library()

_LISTED = 20


@register.simple_tag
def waiting_count(user: Any) -> int:
    """Returns how many assignments are waiting for a user, for a project's own menu."""
    return for_user(user).count()


def _admin_url(request: Any, view: str, assignment: Assignment) -> str:
    """Returns a link that leads back to this page, or nothing if this admin site has no inbox."""
    name, site = f"admin:dbos_inbox_assignment_{view}", request.resolver_match.namespace
    try:
        path = reverse(name, args=[assignment.pk], current_app=site)
    except NoReverseMatch:
        return ""
    return f"{path}?{urlencode({'next': request.path})}"


@register.simple_tag
def waiting_about(request: Any, subject: Any) -> list[pages.Item]:
    """Returns the user's open assignments about an object, for its page in the admin."""
    found = for_user(request.user).about(subject).defer("details")[:_LISTED]
    return pages.items(found, partial(_admin_url, request, "change"))


@register.simple_tag
def assignments_of(request: Any, workflow: Any) -> list[pages.Item]:
    """Returns a workflow's latest assignments, of those that the user has or may reassign."""
    found = Assignment.objects.visible().filter(workflow_uuid=workflow.pk).reverse()
    keys = people.keys_of(people.as_of_now(request.user))
    if not request.user.has_perm(pages.REASSIGN_PERMISSION):
        found = found.assigned_to(keys)

    def url(assignment: Assignment) -> str:
        view = "reassign" if set(keys).isdisjoint(assignment.assignees) else "change"
        return _admin_url(request, view, assignment)

    return pages.items(found.defer("details", "answer")[:_LISTED], url)
