"""Turns the text in the workflow list's search box into a query."""

from collections.abc import Iterator
from contextlib import suppress

from django.apps import apps
from django.contrib.admin import AdminSite
from django.core.exceptions import ValidationError
from django.db.models import Model, Q
from django.utils.translation import gettext_lazy

from ..arguments import MAX_NAME_LENGTH, subject_key_for
from ..errors import InvalidArgument
from ..inspection.filters import known_names
from ..models import WorkflowStatus
from .filters import has_attribute

HELP = gettext_lazy(
    "An id or its beginning, a subject such as “order 123”, an attribute as key=value, or a name."
)


def matching_names(term: str) -> list[str]:
    """Returns the workflow names that contain the term, or none if some id begins with it.

    Ids take precedence because they are indexed and names are not.
    """
    names = [name for name in known_names() if term.lower() in name.lower()]
    rows = WorkflowStatus.objects.filter(pk__startswith=term).order_by("pk")
    return names if names and not rows.values_list("pk").first() else []


def condition(site: AdminSite, term: str) -> Q:
    found = Q(name__in=names) if (names := matching_names(term)) else Q(pk__startswith=term)
    for key in _subject_keys(site, term):
        found |= Q(subjects__contains=[key])
    return found | has_attribute(term) if "=" in term[1:] else found


def _subject_keys(site: AdminSite, term: str) -> Iterator[str]:
    """Yields the subject keys that the term could mean.

    It understands "shop.order:123", "order 123" and "Order #123". A bare "123" is tried for every
    model on this admin site.
    """
    if len(term) > MAX_NAME_LENGTH:
        return
    if ":" in term:
        yield term
    noun, _, key = term.rpartition(" ")
    for model in apps.get_models():
        if _has_name(model, noun) if noun else site.is_registered(model):
            meta = (model._meta.concrete_model or model)._meta
            if meta.app_label != "dbos_django" and not meta.is_composite_pk:
                with suppress(ValidationError, InvalidArgument):
                    yield subject_key_for(model, key.removeprefix("#"))


def _has_name(model: type[Model], noun: str) -> bool:
    meta = model._meta
    return noun.strip().lower() in (
        meta.model_name,
        meta.label_lower,
        str(meta.verbose_name).lower(),
    )
