"""Connects actions to a model admin: their URLs, their buttons and the list's action menu."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.translation import gettext as _

from ..conf import config
from . import display, once
from .actions import Action
from .confirmation import Confirmation
from .selection import SelectionAdmin


class ActionAdmin(SelectionAdmin):
    """This model admin lets users change its objects, but only through actions.

    For each of its ``action_classes``, a subclass also defines ``bulk_action(...)`` and
    ``permission_check(...)``, because Django looks those up by name.
    """

    action_classes: ClassVar[list[type[Action[Any]]]] = []

    def get_urls(self) -> list[URLPattern]:
        own = [
            self.route(
                f"<path:object_id>/{action.name}/", action.name, partial(self.action_view, action)
            )
            for action in self.action_classes
        ]
        return [non_atomic(pattern) for pattern in [*own, *super().get_urls()]]

    def buttons(self, request: HttpRequest, obj: Any) -> list[Any]:
        return [
            (action, self.url(action.name, obj.pk))
            for action in self.action_classes
            if action.offered(obj) and action.permitted(self, request, obj)
        ]

    def action_view(
        self, action: type[Action[Any]], request: HttpRequest, object_id: str
    ) -> HttpResponse:
        if answer := once.earlier_answer(self, request):
            return answer
        if (obj := self.find(request, object_id)) is None:
            return HttpResponseRedirect(self.url("changelist"))
        return self.perform(request, action, [obj], self.url("change", obj.pk))

    def perform(
        self, request: HttpRequest, action: type[Action[Any]], chosen: list[Any], back: str
    ) -> HttpResponse:
        if not all(action.permitted(self, request, obj) for obj in chosen):
            raise PermissionDenied
        return Confirmation(self, request, action, chosen, back).respond()


def non_atomic(pattern: URLPattern) -> URLPattern:
    """A change can be retried after a deadlock only if its view opens the transaction itself."""
    pattern.callback = transaction.non_atomic_requests(config().database)(pattern.callback)
    return pattern


def bulk_action(action: type[Action[Any]]) -> Callable[..., HttpResponse]:
    """Makes the entry in a list's action menu. The admin also needs a ``has_<name>_permission``."""

    @admin.action(description=action.menu_label, permissions=[action.name])
    def run(self: ActionAdmin, request: HttpRequest, queryset: QuerySet[Any]) -> HttpResponse:
        if answer := once.earlier_answer(self, request):
            return answer
        back = request.get_full_path()
        if queryset.order_by()[: self.max_selection + 1].count() > self.max_selection:
            refusal = _(
                "Nothing was changed: more than %(count)s match, which is the limit for one "
                "action. Narrow the list, by time for example."
            )
            messages.error(request, display.with_count(refusal, self.max_selection))
            return HttpResponseRedirect(back)
        return self.perform(request, action, self.selection(request, queryset), back)

    return run


def permission_check(action: type[Action[Any]]) -> Callable[..., bool]:
    """Makes the ``has_<name>_permission`` method for an action."""

    def check(self: ActionAdmin, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perm(f"dbos_django.{action.codename}")

    return check
