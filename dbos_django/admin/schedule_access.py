"""Says which workflows a user may schedule, and whose arguments they may see and change.

A schedule starts workflows. So choosing its workflow or its arguments needs the permission to
start that workflow, which is the workflows' model admin's to give.
"""

from datetime import datetime
from inspect import Parameter
from typing import Any

from django.contrib.admin import AdminSite
from django.http import HttpRequest

from .. import signatures
from ..engine.definitions import WorkflowDefinition
from ..models import WorkflowStatus
from . import start_page
from .arguments_form import type_of


def _workflow_admin(site: AdminSite) -> Any:
    return site.get_model_admin(WorkflowStatus) if site.is_registered(WorkflowStatus) else None


def may_start(site: AdminSite, request: HttpRequest, name: str | None = None) -> bool:
    admin = _workflow_admin(site)
    return admin is not None and start_page.is_permitted(admin, request, name)


def may_view_payloads(site: AdminSite, request: HttpRequest) -> bool:
    admin = _workflow_admin(site)
    return admin is not None and bool(admin.has_payloads_permission(request, None))


def tick_parameter(definition: WorkflowDefinition, bound: int = 0) -> Parameter | None:
    """Returns the parameter that a schedule would fill in, after ``bound`` model instances."""
    parameters = list(signatures.signature(definition.fn).parameters.values())
    first = next(iter(parameters[definition.supplied_parameters + bound :]), None)
    return first if first and first.kind <= Parameter.POSITIONAL_OR_KEYWORD else None


def may_schedule(site: AdminSite, request: HttpRequest, name: str) -> bool:
    """Returns whether this function is made to take a tick, and the user may start it."""
    if (found := start_page.own_function(name)) is None:
        return False
    if (first := tick_parameter(found)) is None or not may_start(site, request, name):
        return False
    if first.name == "tick":
        return True
    # Many a step takes a datetime, and makes sense only inside its workflow.
    takes_time = type_of(found.fn, first).annotation is datetime
    return takes_time and start_page.may_start(_workflow_admin(site), request, name)
