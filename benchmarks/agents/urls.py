"""The view that readers connect to."""

from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from django.urls import path

import dbos_django as dbos
from dbos_django.models import WorkflowStatus


def tokens(request: HttpRequest, id: str) -> dbos.StreamResponse:
    # Like a real access check, the query gives the request a thread and a connection.
    return dbos.StreamResponse(request, get_object_or_404(WorkflowStatus, pk=id), "tokens")


urlpatterns = [path("<id>", tokens)]
