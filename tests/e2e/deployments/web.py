import os

from django.http import JsonResponse
from django.urls import path

from . import workflows


def double(request, n):
    handle = workflows.double.start(n)
    return JsonResponse({"id": handle.id, "result": handle.result(30), "pid": os.getpid()})


urlpatterns = [path("double/<int:n>", double)]


class ReplicaRouter:
    def db_for_read(self, model, **hints):
        return "replica"

    def db_for_write(self, model, **hints):
        return "default"
