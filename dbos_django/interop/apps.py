from django.apps import AppConfig, apps
from django.db.models.signals import post_migrate

from . import schema


class InteropConfig(AppConfig):
    name = "dbos_django.interop"
    label = "dbos_interop"
    verbose_name = "Stock DBOS clients"

    def ready(self) -> None:
        # Django sends the signal only for apps that have models.
        post_migrate.connect(schema.refresh, apps.get_app_config("dbos_django"))
