"""The inbox's URLs, for ``path("inbox/", include("dbos_django.inbox.urls"))``."""

from django.urls import path

from . import views

app_name = "dbos_inbox"

urlpatterns = [
    path("", views.waiting, name="list"),
    path("<uuid:id>/", views.assignment, name="assignment"),
]
