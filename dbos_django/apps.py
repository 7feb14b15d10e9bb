"""Configures the Django app, and imports each installed app's ``workflows`` module at start-up."""

import sys
from collections.abc import Callable
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.db.models.signals import post_migrate, pre_migrate
from django.utils.module_loading import autodiscover_modules, import_string
from django.utils.translation import gettext_lazy as _


class DbosConfig(AppConfig):
    """The app's configuration, which registers its system checks and finds the workflows."""

    name = "dbos_django"
    verbose_name = _("Workflows")

    def ready(self) -> None:
        from . import checks, forks  # noqa: F401
        from .db import functions
        from .features import requests
        from .features.lifecycle.erasure import delete_queryset
        from .features.redaction import redacting
        from .models import WorkflowQuerySet

        WorkflowQuerySet.delete_through_engine = delete_queryset
        WorkflowQuerySet.redact_through_engine = redacting.redact
        WorkflowQuerySet.aredact_through_engine = redacting.aredact
        requests.run_in_test = _run_in_test
        pre_migrate.connect(functions.install, self)
        post_migrate.connect(functions.install, self)

        autodiscover_modules("workflows")
        # Import each app's tasks.py only if our task backend is in use, since otherwise that module
        # may belong to another task queue.
        for params in getattr(settings, "TASKS", {}).values():
            backend = import_string(params["BACKEND"])
            if any(base.__module__.startswith("dbos_django.") for base in backend.__mro__):
                backend.discover()

        if sys.argv[1:2] == ["runserver"]:
            from .management import runserver

            runserver.start_worker()


def _run_in_test(id: str, is_over: Callable[[Any], bool], timeout_ms: int | None) -> bool:
    """Hands an ``ask`` to the test helpers, without importing them outside a test."""
    from .db.django_connection import engine_connection, in_test_case

    if f"{__package__}.testing" not in sys.modules and not in_test_case(engine_connection()):
        return False
    from .testing.asking import run_until

    return run_until(id, is_over, timeout_ms)
