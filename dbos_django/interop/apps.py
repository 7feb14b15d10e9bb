from django.apps import AppConfig


class InteropConfig(AppConfig):
    name = "dbos_django.interop"
    label = "dbos_interop"
    verbose_name = "Stock DBOS clients"
