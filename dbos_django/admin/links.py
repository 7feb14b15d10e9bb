"""Builds URLs within one admin site, and quotes ids for use in them."""

from django.contrib.admin import AdminSite, utils
from django.db.models import Model
from django.http import HttpRequest
from django.urls import reverse
from django.utils.http import urlencode

from ..models import WorkflowStatus
from ..status import Status

# Django does not quote dots, and a browser would treat these two ids as relative paths.
_DOTS = {".": "_2E", "..": "_2E_2E"}
_QUOTED_DOTS = {quoted: id for id, quoted in _DOTS.items()}


def quote(id: str) -> str:
    return _DOTS.get(id) or utils.quote(id)


def unquote(object_id: str) -> str:
    return utils.unquote(as_django_quotes(object_id))


def as_django_quotes(object_id: str) -> str:
    """Undoes this module's extra quoting of dots, and leaves Django's own quoting in place."""
    return _QUOTED_DOTS.get(object_id, object_id)


def url(site: AdminSite, model: type[Model], view: str, id: object = None, **query: object) -> str:
    name = f"admin:{model._meta.app_label}_{model._meta.model_name}_{view}"
    path = reverse(name, args=[] if id is None else [quote(str(id))], current_app=site.name)
    given = {key: str(value) for key, value in query.items() if value is not None}
    return f"{path}?{urlencode(given)}" if given else path


def workflows(site: AdminSite, **filters: object) -> str:
    """Returns the URL of the workflow list with these filters."""
    return url(site, WorkflowStatus, "changelist", **filters)


def failures(site: AdminSite, step: str | None, error: str | None, **filters: object) -> str:
    """Returns the URL of the workflows that failed with this error, in this step or in none."""
    place = {"failed_step": step} if step else {"failed_step__isnull": True}
    return workflows(site, status=Status.ERROR, error_type=error, **filters, **place)


def may_see(site: AdminSite, request: HttpRequest, model: type[Model]) -> bool:
    registered = site.is_registered(model)
    return registered and site.get_model_admin(model).has_view_or_change_permission(request)
