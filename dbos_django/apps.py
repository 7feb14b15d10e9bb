"""Configures the Django app, and imports each installed app's ``workflows`` module at start-up."""

from django.apps import AppConfig
from django.conf import settings
from django.db.models.signals import post_migrate, pre_migrate
from django.utils.module_loading import autodiscover_modules, import_string


class DbosConfig(AppConfig):
    """The app's configuration, which registers its system checks and finds the workflows."""

    name = "dbos_django"
    verbose_name = "Workflows"

    def ready(self) -> None:
        from . import checks, forks  # noqa: F401
        from .db import functions
        from .features.lifecycle.erasure import delete_queryset
        from .models import WorkflowQuerySet

        WorkflowQuerySet.delete_through_engine = delete_queryset
        pre_migrate.connect(functions.install, self)
        post_migrate.connect(functions.install, self)

        autodiscover_modules("workflows")
        # Import each app's tasks.py only if our task backend is in use, since otherwise that module
        # may belong to another task queue.
        for params in getattr(settings, "TASKS", {}).values():
            backend = import_string(params["BACKEND"])
            if any(base.__module__.startswith("dbos_django.") for base in backend.__mro__):
                backend.discover()
