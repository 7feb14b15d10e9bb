"""What the admin's pages and the inbox's own have in common: listing, and answering."""

import logging
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django.contrib import messages
from django.core.exceptions import ObjectDoesNotExist, PermissionDenied
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.translation import gettext as _

from ..errors import SerializationError, WorkflowRedacted
from ..formatting import optional_local_time
from . import people
from .models import Assignment, AssignmentQuerySet

logger = logging.getLogger("dbos_django")

PAGE_SIZE = 50
REASSIGN_PERMISSION = "dbos_inbox.reassign_assignment"


class Item(NamedTuple):
    """An item is what templates show of an assignment."""

    assignment: Assignment
    url: str
    assignees: list[str]
    #: The times are local, since templates do not convert them if ``USE_TZ`` is off.
    created: datetime | None
    due: datetime | None
    #: How it was closed. It is empty while the assignment is open.
    outcome: str
    answered_by: str | None
    answered: datetime | None


def items(assignments: Iterable[Assignment], url: Callable[[Assignment], str]) -> list[Item]:
    found = list(assignments)
    names = people.names(key for a in found for key in [*a.assignees, a.answered_by] if key)
    return [
        Item(
            assignment=each,
            url=url(each),
            assignees=[names[key] for key in each.assignees],
            created=optional_local_time(each.created_at),
            due=optional_local_time(each.due_at),
            outcome=each.outcome(names),
            answered_by=names.get(each.answered_by or ""),
            answered=optional_local_time(each.answered_at),
        )
        for each in found
    ]


def listing(
    request: HttpRequest, assignments: AssignmentQuerySet, url: Callable[[Assignment], str]
) -> dict[str, Any]:
    """Returns the context for one page of a list."""
    page = Paginator(assignments.defer("details"), PAGE_SIZE).get_page(request.GET.get("page"))
    return {"page": page, "items": items(page, url)}


def find(id: UUID) -> Assignment | None:
    found: Assignment | None = Assignment.objects.visible().filter(pk=id).first()
    return found


def back_url(request: HttpRequest, default: str) -> str:
    """Returns the page that the user has come from, if the link named one of this site."""
    url = request.GET.get("next", "")
    return url if url_has_allowed_host_and_scheme(url, {request.get_host()}) else default


def answer_page(
    request: HttpRequest,
    id: UUID,
    list_url: str,
    render: Callable[[dict[str, Any]], HttpResponse],
) -> HttpResponse:
    """Shows an assignment's form to an assignee, and takes it when it is sent.

    Everybody else gets the same page as for an assignment that does not exist.
    """
    back = back_url(request, list_url)
    user, assignment, form, problem = people.as_of_now(request.user), find(id), None, None
    if assignment is None or not assignment.is_for(user):
        return _not_found(render, back)
    try:
        description = assignment.description
        if assignment.is_open and request.method != "POST":
            form = assignment.get_form(user)
        elif assignment.is_open:
            form = assignment.submit(user, request.POST, request.FILES)
            assignment = find(id)
    except PermissionDenied:  # It has just been reassigned.
        return _not_found(render, back)
    except WorkflowRedacted:
        description = ""
    except (SerializationError, ObjectDoesNotExist):
        logger.exception("The form of the assignment %s cannot be built.", id)
        description = ""
        problem = _(
            "This form cannot be shown, because the site has changed or something that the form "
            "needs has been deleted. Please try again in a minute."
        )
    if assignment is None:
        return _not_found(render, back)
    if request.method == "POST" and assignment.answered_by == people.user_key(user):
        if form is not None and form.is_valid():
            text = _("Thank you. Your answer to “%(title)s” has been recorded.")
        else:  # This is a double click, or a second tab.
            text = _("Your first answer to “%(title)s” has been recorded, and it stands.")
        messages.success(request, text % {"title": assignment.title}, fail_silently=True)
        return HttpResponseRedirect(back)
    [item] = items([assignment], lambda _assignment: request.path)
    return render(
        {
            "title": assignment.title,
            "item": item,
            "description": description,
            "form": form if assignment.is_open else None,
            "problem": problem,
            "was_too_late": request.method == "POST" and not assignment.is_open,
            "back": back,
        }
    )


def _not_found(render: Callable[[dict[str, Any]], HttpResponse], back: str) -> HttpResponse:
    problem = _("This is not waiting for you. It may have been reassigned, or deleted.")
    response = render({"title": _("Not in your inbox"), "problem": problem, "back": back})
    response.status_code = 404
    return response
