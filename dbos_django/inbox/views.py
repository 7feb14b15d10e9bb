"""The inbox's pages for people who are not staff."""

from uuid import UUID

from django.contrib.auth.decorators import login_required
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.translation import gettext as _
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_protect
from django.views.decorators.http import require_http_methods, require_safe

from . import pages
from .models import for_user


def _url(request: HttpRequest, name: str, *args: object) -> str:
    namespace = request.resolver_match.namespace if request.resolver_match else None
    return reverse(f"dbos_inbox:{name}", args=args, current_app=namespace)


@never_cache
@login_required
@require_safe
def waiting(request: HttpRequest) -> HttpResponse:
    context = pages.listing(
        request, for_user(request.user), lambda each: _url(request, "assignment", each.pk)
    )
    context["title"] = _("Waiting for me")
    return TemplateResponse(request, "dbos_inbox/list.html", context)


@never_cache
@login_required
@csrf_protect
@require_http_methods(["GET", "HEAD", "POST"])
def assignment(request: HttpRequest, id: UUID) -> HttpResponse:
    return pages.answer_page(
        request,
        id,
        _url(request, "list"),
        lambda context: TemplateResponse(request, "dbos_inbox/assignment.html", context),
    )
