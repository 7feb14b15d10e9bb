"""The Django app configuration for ``dbos_django.interop``."""

from django.apps import AppConfig, apps
from django.db.models.signals import post_migrate, pre_migrate

from . import schema


class InteropConfig(AppConfig):
    """Keeps the clients' schema up to date at each ``migrate``."""

    name = "dbos_django.interop"
    label = "dbos_interop"
    verbose_name = "Stock DBOS clients"

    def ready(self) -> None:
        # Django sends these signals only for apps that have models, and this app has none.
        engine = apps.get_app_config("dbos_django")
        pre_migrate.connect(schema.prepare, engine)
        post_migrate.connect(schema.refresh, engine)
