"""Labels and links a workflow's subjects, which are the model instances that it is about."""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from django.apps import apps
from django.contrib.admin import AdminSite
from django.db.models import Model
from django.http import HttpRequest
from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe
from django.utils.text import capfirst

from ..serialization.rendering import STRING
from ..serialization.text import clean_text
from . import links

#: A reference in a preview, such as ``shop.order(7)``. Strings are matched too, so that text inside
#: one is never taken for a reference.
_REFERENCE = re.compile(rf"{STRING}|\b(?P<model>\w+\.\w+)\((?P<key>-?\d+|{STRING})\)")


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


def linked(site: AdminSite, request: HttpRequest, preview: str) -> SafeString:
    """Returns a value's preview as HTML, in which each reference reads as "Order 7"."""
    parts, end = [], 0
    for match in _REFERENCE.finditer(preview):
        if match["model"]:
            key = match["key"]
            with suppress(ValueError):  # Another client may have stored text that is not JSON.
                key = clean_text(str(json.loads(key)))
            text, url = link(site, request, f"{match['model']}:{key}")
            reference = format_html('<a href="{}">{}</a>', url, text) if url else escape(text)
            parts += [escape(preview[end : match.start()]), reference]
            end = match.end()
    return mark_safe("".join([*parts, escape(preview[end:])]))  # noqa: S308
