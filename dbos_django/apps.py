from django.apps import AppConfig
from django.utils.module_loading import autodiscover_modules


class DbosConfig(AppConfig):
    name = "dbos_django"
    verbose_name = "Workflows"

    def ready(self) -> None:
        from . import checks  # noqa: F401

        autodiscover_modules("workflows")
