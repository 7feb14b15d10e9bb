"""Defines the read-only list and object pages that all four model admins share."""

from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from django import forms
from django.apps import apps
from django.contrib import admin, messages
from django.contrib.admin.models import LogEntry
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import PermissionDenied
from django.db.models import Max
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext as _

from ..inspection import clock
from ..serialization.text import is_clean
from ..status import INBOX_APP
from . import display, links

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

# Only this many of the admin's newest log entries are searched. The log has no index on the object,
# and a live page reloads every few seconds.
_RECENT_LOG_ENTRIES = 100_000


class Summary(NamedTuple):
    """A summary is one line about an object, as a confirmation page lists it."""

    id: str
    url: str
    badge: display.Badge
    note: str


class ConsoleList(ChangeList):
    """This changelist also shows the objects that the code declares but that have no row yet."""

    model_admin: "ConsoleAdmin"

    def get_filters_params(self, params: Any = None) -> dict[str, Any]:
        found = super().get_filters_params(params)
        if not all(is_clean(value) for values in found.values() for value in values):
            raise IncorrectLookupParameters
        return found

    def url_for_result(self, result: Any) -> str:
        return links.url(self.model_admin.admin_site, self.model, "change", result.pk)

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        unstored = self.model_admin.unstored() if self.page_num == 1 else []
        unstored = [obj for obj in unstored if self.query.strip().lower() in obj.pk.lower()]
        self.result_list = [*unstored, *self.result_list]
        self.result_count += len(unstored)
        self.model_admin.prepare(self.result_list)


class ConsoleAdmin(ModelAdmin):
    """This model admin shows objects on read-only pages, in place of Django's change form.

    A subclass implements ``summary`` and ``details``.
    """

    #: The query parameters that the list accepts. With any other, a user could filter on a column
    #: that they may not see, and so learn its value.
    lookups: ClassVar[frozenset[str]] = frozenset()
    detail_template = "object.html"
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False
    sortable_by = ()

    @property
    def media(self) -> forms.Media:
        """Leaves out Django's scripts, which no page needs. A subclass's ``Media`` still counts."""
        return forms.Media()

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        # Site-wide actions are left out: they would bypass the engine, and may check no permission.
        offered = super().get_actions(request)
        return {name: offered[name] for name in map(str, self.actions or ()) if name in offered}

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        return lookup.removesuffix("__exact") in self.lookups

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return ConsoleList

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        title = str(self.opts.verbose_name_plural).capitalize()
        return super().changelist_view(request, {"title": title, **(extra_context or {})})

    def route(self, route: str, name: str, view: Callable[..., HttpResponse]) -> URLPattern:
        """Makes a URL pattern for an extra view, named and protected like the admin's own."""
        view = update_wrapper(partial(view), self.change_view)
        name = f"{self.opts.app_label}_{self.opts.model_name}_{name}"
        return path(route, self.admin_site.admin_view(view), name=name)

    def url(self, view: str, id: object = None, **query: object) -> str:
        return links.url(self.admin_site, self.model, view, id, **query)

    def content_type(self) -> ContentType:
        return ContentType.objects.get_for_model(self.model, for_concrete_model=False)

    def page(self, request: HttpRequest, template: str, context: dict[str, Any]) -> HttpResponse:
        request.current_app = self.admin_site.name
        shared = self.admin_site.each_context(request)
        shared |= {"opts": self.opts, "now": clock.now(), "console_site": self.admin_site}
        shared["has_inbox"] = apps.is_installed(INBOX_APP)
        return TemplateResponse(request, f"admin/dbos_django/{template}", shared | context)

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        stored = super().get_object(request, object_id) if is_clean(object_id) else None
        return stored or next((obj for obj in self.unstored() if obj.pk == object_id), None)

    def unstored(self) -> list[Any]:
        """Returns unsaved objects for what the code declares but no worker has stored yet."""
        return []

    def find(self, request: HttpRequest, object_id: str) -> Any:
        """Returns the object that a URL names.

        If there is none, warns the user and returns None.
        """
        obj = self.get_object(request, id := links.unquote(object_id))
        if not self.has_view_permission(request, obj):
            raise PermissionDenied
        if obj is None:
            names = {"name": self.opts.verbose_name, "id": id}
            messages.warning(request, _("There is no %(name)s “%(id)s”.") % names)
        return obj

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        if request.method not in ("GET", "HEAD"):
            raise PermissionDenied
        if (obj := self.find(request, object_id)) is None:
            return HttpResponseRedirect(self.url("changelist"))
        self.prepare([obj])
        context = {
            "title": str(obj.pk),
            "original": obj,
            "badge": self.summary(obj).badge,
            "buttons": self.buttons(request, obj),
            "log": self._latest_log_entries(obj),
            "history_url": self.url("history", obj.pk),
            **self.details(request, obj),
        }
        return self.page(request, self.detail_template, context | (extra_context or {}))

    def history_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        return super().history_view(request, links.as_django_quotes(object_id), extra_context)

    def write_log(
        self, request: HttpRequest, flag: int, texts: Mapping[str, str], reason: str
    ) -> None:
        """Adds an entry to the admin's log for each text. The keys are objects' primary keys."""
        content_type = self.content_type()
        entries = [
            LogEntry(
                user_id=request.user.pk,
                content_type_id=content_type.pk,
                object_id=id,
                object_repr=id[:200],
                action_flag=flag,
                change_message=f"{text} Reason: {reason}" if reason else text,
            )
            for id, text in texts.items()
        ]
        if len(entries) == 1:  # As in Django's own admin, a single entry sends post_save.
            entries[0].save()
        else:
            LogEntry.objects.bulk_create(entries, batch_size=2000)

    def _latest_log_entries(self, obj: Any) -> list[LogEntry]:
        newest = LogEntry.objects.aggregate(pk=Max("pk", default=0))["pk"]
        entries = LogEntry.objects.filter(
            content_type=self.content_type(), object_id=obj.pk, pk__gt=newest - _RECENT_LOG_ENTRIES
        )
        return list(entries.select_related("user").order_by("-pk")[:10])

    def buttons(self, request: HttpRequest, obj: Any) -> list[Any]:
        """Returns the actions to offer on an object's page, each with its URL."""
        return []

    def prepare(self, objects: list[Any]) -> None:
        """Sets the attributes that the columns need on the objects of a page, in a few queries."""
        now = clock.now()
        for obj in objects:
            obj.now = now

    def summary(self, obj: Any) -> Summary:
        raise NotImplementedError

    def details(self, request: HttpRequest, obj: Any) -> dict[str, Any]:
        """Returns the context for ``detail_template``."""
        raise NotImplementedError
