"""Serves "Start a workflow": the choice of a function, and then the form for its arguments."""

import inspect
from functools import partial
from typing import Any

from django import forms
from django.contrib.admin import AdminSite
from django.contrib.admin.models import ADDITION
from django.core.exceptions import PermissionDenied
from django.db.models import Model, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ..engine import definitions
from ..engine.definitions import WorkflowDefinition
from ..errors import WorkflowError
from ..features.queues import run_time
from ..features.workflows import named
from ..status import BUILT_IN_WORKFLOW
from . import once
from .actions import ReasonForm
from .arguments_form import ArgumentsForm, Call
from .base import ConsoleAdmin
from .filters import DateTimeLocalInput


class OptionsForm(forms.Form):
    """This form holds the options of ``using()`` that an operator may need, and the reason."""

    id = forms.CharField(
        required=False, label=gettext_lazy("Id"), help_text=gettext_lazy("Empty for a new one.")
    )
    queue = forms.ChoiceField(required=False, label=gettext_lazy("Queue"))
    partition = forms.CharField(
        required=False,
        label=gettext_lazy("Partition"),
        help_text=gettext_lazy("For a queue with limits for each partition."),
    )
    delay = forms.DateTimeField(
        required=False, label=gettext_lazy("Not before"), widget=DateTimeLocalInput
    )
    reason = ReasonForm.base_fields["reason"]

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        queue: Any = self.fields["queue"]
        queue.choices = [("", _("Its usual queue")), *((q.name, q.name) for q in run_time.list())]


def own_function(name: str) -> WorkflowDefinition | None:
    """Returns the project's function of this name. An alias and a built-in workflow give None."""
    found = definitions.workflows.get(name)
    is_own = found is not None and found.name == name and not name.startswith(BUILT_IN_WORKFLOW)
    return found if is_own else None


def is_permitted(admin: Any, request: HttpRequest, name: str | None) -> bool:
    return bool(admin.has_view_permission(request) and admin.has_start_permission(request, name))


def may_start(admin: ConsoleAdmin, request: HttpRequest, name: str | None = None) -> bool:
    """Returns whether the user may start this function or, without a name, any at all."""
    if not is_permitted(admin, request, name):
        return False
    if name is None:
        return True
    if (found := own_function(name)) is None:
        return False
    # Any step can be started as a job, but most make sense only inside their workflows.
    return found.step is None or admin.get_queryset(request).filter(name=name).exists()


def respond(admin: ConsoleAdmin, request: HttpRequest) -> HttpResponse:
    name = request.GET.get("name")
    if not is_permitted(admin, request, name):
        raise PermissionDenied
    if name is None:
        return admin.page(request, "start_choice.html", _choice_context(admin, request))
    if not may_start(admin, request, name):
        raise Http404
    if answer := once.earlier_answer(admin, request):
        return answer
    definition = definitions.workflows[name]
    data = request.POST if request.method == "POST" else None
    arguments = ArgumentsForm(
        definition.fn,
        data,
        skip=definition.supplied_parameters,
        choices=partial(visible_instances, admin.admin_site, request),
    )
    options = OptionsForm(data)
    if arguments.is_valid() and options.is_valid():
        start = partial(_start, admin, request, name, arguments.call(), options.cleaned_data)
        try:
            return once.commit(request, start)
        except WorkflowError as error:
            options.add_error(None, str(error))
    context = {
        "title": _("Start %(name)s") % {"name": name},
        "summary": summary_of(definition),
        "arguments": arguments,
        "options": options,
        "once": once.token(request),
        "back": admin.url("function", name=name),
    }
    return admin.page(request, "start.html", context)


def _choice_context(admin: ConsoleAdmin, request: HttpRequest) -> dict[str, Any]:
    functions = [
        (name, summary_of(found), admin.url("start", name=name))
        for name, found in sorted(definitions.workflows.items())
        if found.step is None and may_start(admin, request, name)
    ]
    return {"title": _("Start a workflow"), "functions": functions}


def summary_of(definition: WorkflowDefinition) -> str:
    """Returns the first paragraph of the function's docstring."""
    return inspect.cleandoc(definition.fn.__doc__ or "").partition("\n\n")[0]


def visible_instances(site: AdminSite, request: HttpRequest, model: type[Model]) -> QuerySet[Any]:
    """If a model's own admin hides an instance from the user, they cannot pass it either."""
    if site.is_registered(model):
        return site.get_model_admin(model).get_queryset(request)
    return model._default_manager.all()


def _start(
    admin: ConsoleAdmin, request: HttpRequest, name: str, call: Call, options: dict[str, Any]
) -> once.Answer:
    given = {key: value for key, value in options.items() if value and key != "reason"}
    handle = named(name).using(id_reuse="reject", **given).start(*call.args, **call.kwargs)
    # The arguments stay out of the log, which users without ``view_payloads`` can read.
    admin.write_log(request, ADDITION, {handle.id: "Started."}, options["reason"])
    message = _("Started the workflow “%(id)s”.") % {"id": handle.id}
    return once.Answer(message, admin.url("change", handle.id))
