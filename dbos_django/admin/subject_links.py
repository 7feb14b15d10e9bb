"""Labels and links a workflow's subjects, which are the model instances that it is about."""

from typing import NamedTuple

from django.apps import apps
from django.contrib.admin import AdminSite
from django.db.models import Model
from django.http import HttpRequest
from django.utils.text import capfirst

from . import links


class Link(NamedTuple):
    """A link is a text with a URL, or without one if there is no page that the user may see."""

    text: str
    url: str | None


def _split(key: str) -> tuple[type[Model] | None, str]:
    name, _, pk = key.partition(":")
    try:
        return apps.get_model(name), pk
    except (LookupError, ValueError):
        return None, pk


def label(key: str) -> str:
    """Turns "shop.order:7" into "Order 7".

    The instance is not loaded, because it may be gone or the user may not be allowed to see it.
    """
    model, pk = _split(key)
    return f"{capfirst(model._meta.verbose_name)} {pk}" if model else key


def link(site: AdminSite, request: HttpRequest, key: str) -> Link:
    model, pk = _split(key)
    visible = model and links.may_see(site, request, model)
    return Link(label(key), links.url(site, model, "change", pk) if model and visible else None)
