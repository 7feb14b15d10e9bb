"""The support page. Every view finds the chat through one of the visitor's own orders."""

from django import forms
from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import path
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods, require_POST, require_safe

import dbos_django as dbos
from project.support.workflows import CHAT, MESSAGE, chat, chat_id
from project.views import own_orders


class MessageForm(forms.Form):
    text = forms.CharField(max_length=500)


@require_http_methods(["GET", "HEAD", "POST"])
@never_cache
def page(request: HttpRequest, pk: int) -> HttpResponse:
    order = get_object_or_404(own_orders(request), pk=pk)
    if request.method != "POST":
        return render(request, "shop/support.html", {"order": order})
    if (form := MessageForm(request.POST)).is_valid():
        handle = chat.using(id=chat_id(pk)).start(pk)
        if handle.status().ended:  # The last chat is over, so a new one takes its place.
            dbos.delete(handle)
            chat.using(id=chat_id(pk)).start(pk)
        dbos.send(handle, form.cleaned_data["text"], MESSAGE)
    else:
        messages.warning(request, "Write a message of up to 500 characters.")
    return redirect("support", pk)


@require_safe
def events(request: HttpRequest, pk: int) -> dbos.StreamResponse:
    get_object_or_404(own_orders(request), pk=pk)
    return dbos.StreamResponse(request, chat_id(pk), CHAT, seconds=30)


@require_POST
def decide(request: HttpRequest, pk: int) -> HttpResponse:
    """Answers a question, which the page names by the id of its event."""
    from dbos_django.contrib.pydantic_ai import resolve

    get_object_or_404(own_orders(request), pk=pk)
    try:
        offset = int(request.POST.get("question", "")) - 1
        # The token comes from this chat's own stream, so nobody can answer in another chat.
        question = dbos.read_stream_value(chat_id(pk), CHAT, offset, timeout=0)
        token, calls = question["token"], question["calls"]
    except (ValueError, TypeError, KeyError, dbos.WorkflowError):
        raise Http404 from None
    resolve(token, {"approvals": dict.fromkeys(calls, "approve" in request.POST)})
    return redirect("support", pk)


urlpatterns = [
    path("", page, name="support"),
    path("events/", events, name="support-events"),
    path("decide/", decide, name="support-decide"),
]
