"""The Django app configuration for ``dbos_django.interop``."""

from django.apps import AppConfig, apps
from django.db.models.signals import post_migrate

from . import schema


class InteropConfig(AppConfig):
    """Keeps the functions of the ``dbos`` schema up to date after each ``migrate``."""

    name = "dbos_django.interop"
    label = "dbos_interop"
    verbose_name = "Stock DBOS clients"

    def ready(self) -> None:
        # Django sends the signal only for apps that have models, and this app has none.
        post_migrate.connect(schema.refresh, apps.get_app_config("dbos_django"))
