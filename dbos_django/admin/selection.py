"""Reads and locks the objects that the user has chosen for an action."""

from collections.abc import Collection
from typing import Any

from django.contrib.admin import helpers
from django.db.models import QuerySet
from django.http import HttpRequest

from .base import ConsoleAdmin, Summary


class SelectionAdmin(ConsoleAdmin):
    """This model admin supplies actions with the objects that they work on."""

    #: The most objects that one action may change. It locks them all until it commits.
    max_selection = 25_000

    def selection(self, request: HttpRequest, queryset: QuerySet[Any]) -> list[Any]:
        """Returns the objects that the user picked, including any that have no row yet."""
        ticked = set(request.POST.getlist(helpers.ACTION_CHECKBOX_NAME))
        unstored = [obj for obj in self.unstored() if obj.pk in ticked]
        return [*unstored, *self.for_action(queryset)]

    def for_action(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        """Leaves out of a queryset the columns that no action needs."""
        return queryset

    def load(self, request: HttpRequest, ids: list[str]) -> list[Any]:
        """Reads those of these objects that exist and that the user may see, in the same order."""
        stored = self.for_action(self.get_queryset(request).filter(pk__in=ids))
        found = {obj.pk: obj for obj in [*self.unstored(), *stored]}
        return [found[id] for id in ids if id in found]

    def lock(self, ids: Collection[str]) -> None:
        """Locks the objects' rows. Like the engine, it does so in the order of their ids."""
        rows = self.model._default_manager.filter(pk__in=ids).order_by("pk")
        list(rows.select_for_update(no_key=True).values_list("pk"))

    def summaries(self, objects: list[Any]) -> list[Summary]:
        self.prepare(objects)
        return list(map(self.summary, objects))
