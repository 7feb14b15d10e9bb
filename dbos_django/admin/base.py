"""What the console's four model admins share. None of them has a form that saves a row."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from django.contrib import admin, messages
from django.contrib.admin import helpers
from django.contrib.admin.models import LogEntry
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import Max, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path

from ..conf import config
from ..serialization.text import is_clean
from . import links, words
from .actions import Verb

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

# The admin's log has no index on the object, and a live page asks every few seconds.
_RECENT_LOG_ENTRIES = 100_000


class Summary(NamedTuple):
    """One line about an object, for a confirmation page."""

    id: str
    url: str
    badge: words.Badge
    note: str


class ConsoleList(ChangeList):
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


def action(verb: type[Verb[Any]]) -> Callable[..., HttpResponse]:
    """The bulk action of a verb. Its admin needs a ``has_<verb>_permission``."""

    @admin.action(
        description=f"{verb.label} selected %(verbose_name_plural)s", permissions=[verb.name]
    )
    def run(self: "ConsoleAdmin", request: HttpRequest, queryset: QuerySet[Any]) -> HttpResponse:
        back = request.get_full_path()
        if queryset.order_by()[: self.max_selection + 1].count() > self.max_selection:
            messages.error(
                request,
                f"Nothing was changed: more than {self.max_selection:,} match, which is the limit "
                "for one action. Narrow the list, by time for example.",
            )
            return HttpResponseRedirect(back)
        return self.perform(request, verb, self.selection(request, queryset), back)

    return run


def permission(verb: type[Verb[Any]]) -> Callable[..., bool]:
    def check(self: "ConsoleAdmin", request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perm(f"dbos_django.{verb.codename}")

    return check


class ConsoleAdmin(ModelAdmin):
    verbs: ClassVar[list[type[Verb[Any]]]] = []
    #: The query parameters that its list takes. Any other could probe a hidden column.
    lookups: ClassVar[frozenset[str]] = frozenset()
    detail_template = "object.html"
    #: One action is one transaction, which holds all its rows until it commits.
    max_selection = 25_000
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False
    sortable_by = ()

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def may(self, request: HttpRequest, verb: type[Verb[Any]], obj: Any = None) -> bool:
        return bool(getattr(self, f"has_{verb.name}_permission")(request, obj))

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        # A site-wide action would write behind the engine's back, perhaps with no permission.
        offered = super().get_actions(request)
        return {name: offered[name] for name in map(str, self.actions or ()) if name in offered}

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        return lookup.removesuffix("__exact") in self.lookups

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return ConsoleList

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        title = str(self.opts.verbose_name_plural).capitalize()
        return super().changelist_view(request, {"title": title, **(extra_context or {})})

    def get_urls(self) -> list[URLPattern]:
        own = [
            self.route(f"<path:object_id>/{verb.name}/", verb.name, partial(self.verb_view, verb))
            for verb in self.verbs
        ]
        patterns = [*own, *super().get_urls()]
        for pattern in patterns:
            # The helper can retry a deadlock only in a transaction that it has opened itself.
            pattern.callback = transaction.non_atomic_requests(config().database)(pattern.callback)
        return patterns

    def route(self, route: str, name: str, view: Callable[..., HttpResponse]) -> URLPattern:
        view = update_wrapper(partial(view), self.change_view)
        name = f"{self.opts.app_label}_{self.opts.model_name}_{name}"
        return path(route, self.admin_site.admin_view(view), name=name)

    def url(self, view: str, id: object = None, **query: object) -> str:
        return links.url(self.admin_site, self.model, view, id, **query)

    def content_type(self) -> ContentType:
        return ContentType.objects.get_for_model(self.model, for_concrete_model=False)

    def page(self, request: HttpRequest, template: str, context: dict[str, Any]) -> HttpResponse:
        request.current_app = self.admin_site.name
        shared = {**self.admin_site.each_context(request), "opts": self.opts, "now": words.now()}
        return TemplateResponse(request, f"admin/dbos_django/{template}", shared | context)

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        stored = super().get_object(request, object_id) if is_clean(object_id) else None
        return stored or next((obj for obj in self.unstored() if obj.pk == object_id), None)

    def unstored(self) -> list[Any]:
        """What the code declares gets its row when a worker starts, and is shown before that."""
        return []

    def find(self, request: HttpRequest, object_id: str) -> Any:
        """The object that an address names, or None after saying that there is none."""
        obj = self.get_object(request, id := links.unquote(object_id))
        if not self.has_view_permission(request, obj):
            raise PermissionDenied
        if obj is None:
            messages.warning(request, f"There is no {self.opts.verbose_name} “{id}”.")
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
            "buttons": [
                (verb, self.url(verb.name, obj.pk))
                for verb in self.verbs
                if verb.offered(obj) and self.may(request, verb, obj)
            ],
            "log": self._log(obj),
            "history_url": self.url("history", obj.pk),
            **self.details(request, obj),
        }
        return self.page(request, self.detail_template, context | (extra_context or {}))

    def history_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        return super().history_view(request, links.as_django_quotes(object_id), extra_context)

    def _log(self, obj: Any) -> list[LogEntry]:
        newest = LogEntry.objects.aggregate(pk=Max("pk", default=0))["pk"]
        entries = LogEntry.objects.filter(
            content_type=self.content_type(), object_id=obj.pk, pk__gt=newest - _RECENT_LOG_ENTRIES
        )
        return list(entries.select_related("user").order_by("-pk")[:10])

    def verb_view(
        self, verb: type[Verb[Any]], request: HttpRequest, object_id: str
    ) -> HttpResponse:
        if (obj := self.find(request, object_id)) is None:
            return HttpResponseRedirect(self.url("changelist"))
        return self.perform(request, verb, [obj], self.url("change", obj.pk))

    def perform(
        self, request: HttpRequest, verb: type[Verb[Any]], chosen: list[Any], back: str
    ) -> HttpResponse:
        if not all(self.may(request, verb, obj) for obj in chosen):
            raise PermissionDenied
        return verb(self, request, chosen).respond(back)

    def selection(self, request: HttpRequest, queryset: QuerySet[Any]) -> list[Any]:
        ticked = set(request.POST.getlist(helpers.ACTION_CHECKBOX_NAME))
        unstored = [obj for obj in self.unstored() if obj.pk in ticked]
        return [*unstored, *queryset]

    def prepare(self, objects: list[Any]) -> None:
        """Gives the objects of one page what their columns need, in a few queries."""
        now = words.now()
        for obj in objects:
            obj.now = now

    def summary(self, obj: Any) -> Summary:
        raise NotImplementedError

    def details(self, request: HttpRequest, obj: Any) -> dict[str, Any]:
        raise NotImplementedError
