"""The support page. Every view finds the chat through one of the visitor's own orders."""

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import path
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods, require_safe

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
        this_chat = chat.using(id=chat_id(pk), subject=order)
        handle = this_chat.start(pk)
        if handle.status().ended:  # The last chat is over, so a new one takes its place.
            dbos.delete(handle)
            this_chat.start(pk)
        dbos.send(handle, form.cleaned_data["text"], MESSAGE)
    else:
        messages.warning(request, "Write a message of up to 500 characters.")
    return redirect("support", pk)


@require_safe
def events(request: HttpRequest, pk: int) -> dbos.StreamResponse:
    get_object_or_404(own_orders(request), pk=pk)
    return dbos.StreamResponse(request, chat_id(pk), CHAT, seconds=30)


urlpatterns = [
    path("", page, name="support"),
    path("events/", events, name="support-events"),
]
