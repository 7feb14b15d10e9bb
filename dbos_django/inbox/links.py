"""Builds the links in mails, which are written where there is no request."""

from contextlib import suppress
from typing import Any

from django.apps import apps
from django.conf import settings
from django.urls import NoReverseMatch, get_script_prefix, reverse
from django.utils.module_loading import import_string

from ..conf import config
from .models import Assignment

_LOCAL_HOSTS = ("localhost", "127.0.0.1", "[::1]")


def site_url() -> str:
    """Returns ``DBOS["SITE_URL"]``, or else the best guess that the project's settings allow."""
    if given := config().site_url:
        return given.rstrip("/")
    hosts = [host.lstrip(".") for host in settings.ALLOWED_HOSTS if host != "*"]
    if apps.is_installed("django.contrib.sites") and (id := getattr(settings, "SITE_ID", None)):
        # Until somebody edits it, the site that Django creates is example.com.
        model: Any = import_string("django.contrib.sites.models.Site")
        sites = model.objects.filter(pk=id).exclude(domain="example.com")
        hosts = [*sites.values_list("domain", flat=True), *hosts]
    public = [host for host in hosts if not host.startswith(_LOCAL_HOSTS)]
    origin = f"https://{public[0]}" if public else "http://localhost:8000"
    return origin + (settings.FORCE_SCRIPT_NAME or "").rstrip("/")


def _admin_path(assignment: Assignment) -> str | None:
    if not apps.is_installed("django.contrib.admin"):
        return None
    from django.contrib.admin.sites import all_sites

    for site in sorted(all_sites, key=lambda site: (site.name != "admin", site.name)):
        with suppress(NoReverseMatch):
            name = "admin:dbos_inbox_assignment_change"
            return reverse(name, args=[assignment.pk], current_app=site.name)
    return None


def _own_path(assignment: Assignment) -> str | None:
    try:
        return reverse("dbos_inbox:assignment", args=[assignment.pk])
    except NoReverseMatch:
        return None


def url_for(assignment: Assignment, user: Any) -> str:
    """Returns the assignment's page for this user: in the admin for staff, and else the inbox's.

    If the project serves neither, it has pages of its own, and the link is to the site.
    """
    admin = _admin_path(assignment) if getattr(user, "is_staff", False) else None
    path = admin or _own_path(assignment) or "/"
    return f"{site_url()}/{path.removeprefix(get_script_prefix()).lstrip('/')}"
