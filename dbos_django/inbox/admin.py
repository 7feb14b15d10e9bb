"""Adds the inbox to the Django admin: "Waiting for me", the answer page, and reassigning."""

from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import UUID

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.db import DatabaseError, transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.functional import lazy
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ..admin import links, subject_links
from ..admin.base import ModelAdmin
from ..conf import config
from ..errors import InvalidArgument, WrongState
from ..formatting import optional_local_time
from ..models import WorkflowStatus
from . import pages, people
from .models import Assignment, for_user


class ReassignForm(forms.Form):
    """Users are typed and not chosen, because a site may have millions."""

    users = forms.CharField(
        label=gettext_lazy("Users"),
        help_text=gettext_lazy("The names that they log in with, separated by commas."),
        required=False,
        max_length=20_000,
    )
    groups: forms.Field = forms.ModelMultipleChoiceField(
        None, label=gettext_lazy("Groups"), required=False
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["groups"].queryset = people.group_choices()  # type: ignore[attr-defined]

    def clean_users(self) -> list[Any]:
        names = filter(None, map(str.strip, self.cleaned_data["users"].split(",")))
        found = {name: people.by_name(name) for name in names}
        if unknown := [name for name, user in found.items() if user is None]:
            raise ValidationError(_("No active user is called %s.") % ", ".join(unknown))
        return list(found.values())

    def clean(self) -> None:
        if not self.errors and not (self.cleaned_data["users"] or self.cleaned_data["groups"]):
            raise ValidationError(_("Name at least one user or group."))


class AssignmentAdmin(ModelAdmin):
    """The inbox's pages. Every staff member has an inbox, so only reassigning needs permission."""

    def has_module_permission(self, request: HttpRequest) -> bool:
        return bool(self.admin_site.has_permission(request))

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        if obj is not None:
            return bool(obj.is_for(people.as_of_now(request.user)))
        return self.has_module_permission(request)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_reassign_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm(pages.REASSIGN_PERMISSION)

    def get_queryset(self, request: HttpRequest) -> Any:
        """The admin's autocomplete uses this for a project's own relations to assignments."""
        return for_user(request.user)

    def get_urls(self) -> list[URLPattern]:
        views: dict[str, tuple[str, Callable[..., HttpResponse]]] = {
            "changelist": ("", self.waiting_view),
            "all": ("all/", self.all_view),
            "change": ("<uuid:id>/", self.answer_view),
            "reassign": ("<uuid:id>/reassign/", self.reassign_view),
        }
        return [
            path(route, self.admin_site.admin_view(view), name=f"dbos_inbox_assignment_{name}")
            for name, (route, view) in views.items()
        ]

    def url(self, view: str, assignment: Assignment | None = None, **query: object) -> str:
        return links.url(self.admin_site, Assignment, view, assignment and assignment.pk, **query)

    def page(self, request: HttpRequest, template: str, context: dict[str, Any]) -> HttpResponse:
        request.current_app = self.admin_site.name
        shared = self.admin_site.each_context(request)
        shared |= {"opts": self.opts, "may_reassign": self.has_reassign_permission(request)}
        if item := context.get("item"):
            shared["subjects"] = self._subjects(request, item.assignment)
        return TemplateResponse(request, f"admin/dbos_inbox/{template}", shared | context)

    def _subjects(self, request: HttpRequest, assignment: Assignment) -> list[subject_links.Link]:
        workflow = WorkflowStatus.objects.filter(pk=assignment.workflow_uuid)
        keys = workflow.values_list("subjects", flat=True).first() or []
        found = (subject_links.link(self.admin_site, request, key) for key in keys[:10])
        return [link for link in found if link.url]

    def waiting_view(self, request: HttpRequest) -> HttpResponse:
        context = pages.listing(request, for_user(request.user), partial(self.url, "change"))
        request._dbos_waiting = context["page"].paginator.count  # type: ignore[attr-defined]
        return self.page(request, "list.html", context | {"title": _("Waiting for me")})

    def all_view(self, request: HttpRequest) -> HttpResponse:
        if not self.has_reassign_permission(request):
            raise PermissionDenied
        context = pages.listing(request, Assignment.objects.open(), partial(self.url, "reassign"))
        context |= {"title": _("Waiting for anybody"), "is_all": True}
        return self.page(request, "list.html", context)

    def answer_view(self, request: HttpRequest, id: UUID) -> HttpResponse:
        render = partial(self.page, request, "assignment.html")
        return pages.answer_page(request, id, self.url("changelist"), render)

    def reassign_view(self, request: HttpRequest, id: UUID) -> HttpResponse:
        """Shows who has had an assignment, and while it is open, lets it be given to others."""
        if not self.has_reassign_permission(request):
            raise PermissionDenied
        if (assignment := pages.find(id)) is None:
            raise Http404
        back = pages.back_url(request, self.url("all"))
        current: Any = people.load(assignment.assignees)
        users = [user for key, user in current.items() if key.startswith("user:")]
        initial = {
            "users": ", ".join(user.get_username() for user in users),
            "groups": [group for key, group in current.items() if key.startswith("group:")],
        }
        form = ReassignForm(request.POST if request.method == "POST" else None, initial=initial)
        if form.is_valid():
            try:
                to = [*form.cleaned_data["users"], *form.cleaned_data["groups"]]
                assignment.reassign(to, by=request.user)
            except WrongState as refusal:
                messages.warning(request, str(refusal))
                return HttpResponseRedirect(back)
            except InvalidArgument as refusal:
                form.add_error(None, str(refusal))
            else:
                messages.success(request, _("“%s” has been reassigned.") % assignment.title)
                return HttpResponseRedirect(back)
        [item] = pages.items([assignment], partial(self.url, "reassign"))
        context = {"title": assignment.title, "item": item, "form": form, "back": back}
        return self.page(request, "reassign.html", context | {"history": _history(assignment)})


def _history(assignment: Assignment) -> list[dict[str, Any]]:
    entries = assignment.reassignments
    names = people.names(key for each in entries for key in [*each["from"], each["by"]] if key)
    return [
        {
            "at": optional_local_time(each["at"]),
            "by": names.get(each["by"]),
            "before": ", ".join(names[key] for key in each["from"]),
        }
        for each in entries
    ]


def _menu_entry(request: Any) -> str:
    """Returns "Waiting for me (3)". It counts once for a request, and only if a page shows it."""
    if not hasattr(request, "_dbos_waiting"):
        try:
            with transaction.atomic(config().database):
                request._dbos_waiting = for_user(request.user).count()
        except DatabaseError:  # The rest of the admin must work before migrate, and in an outage.
            request._dbos_waiting = 0
    if count := request._dbos_waiting:
        return _("Waiting for me (%(count)s)") % {"count": count}
    return _("Waiting for me")


def register(site: admin.AdminSite) -> None:
    """Registers the inbox on a custom admin site. The default site has it already."""
    site.register(Assignment, AssignmentAdmin)
    get_app_list = site.get_app_list

    # A model admin cannot name its own entry in the menu, so the site's list is amended.
    def with_count(request: HttpRequest, *args: Any, **kwargs: Any) -> list[Any]:
        found = get_app_list(request, *args, **kwargs)
        for entry in (entry for app in found for entry in app.get("models", ())):
            if entry.get("model") is Assignment:
                entry["name"] = lazy(_menu_entry, str)(request)
        return found

    site.get_app_list = with_count  # type: ignore[method-assign]


register(admin.site)
