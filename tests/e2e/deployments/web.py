import os
import time
from contextlib import suppress

from django.db import transaction
from django.http import JsonResponse
from django.urls import path

import dbos_django as dbos

from . import workflows


def double(request, n):
    handle = workflows.double.start(n)
    return JsonResponse({"id": handle.id, "result": handle.result(30), "pid": os.getpid()})


def open_counter(request, id):
    """Other requests run while this one is in its transaction."""
    with suppress(KeyError), transaction.atomic():
        workflows.counter.using(id=f"{id} rolled back").start()
        time.sleep(0.01)
        raise KeyError
    with transaction.atomic():
        handle = workflows.counter.using(id=id).start()
        time.sleep(0.01)
    return JsonResponse({"status": handle.status()})


def add(request, id, n):
    return JsonResponse({"total": dbos.ask(id, n, workflows.add_request(), timeout=30)})


def total(request, id):
    return JsonResponse({"total": dbos.handle(id).result(30)})


def totals(request, id):
    dbos.handle(id).status()  # As an access check would, this opens a connection.
    return dbos.StreamResponse(request, id, "totals")


urlpatterns = [
    path("double/<int:n>", double),
    path("<id>/open", open_counter),
    path("<id>/add/<int:n>", add),
    path("<id>/total", total),
    path("<id>/totals", totals),
]


class ReplicaRouter:
    def db_for_read(self, model, **hints):
        return "replica"

    def db_for_write(self, model, **hints):
        return "default"
