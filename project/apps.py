from typing import Any

from django.apps import AppConfig
from django.db.models.signals import post_migrate

# The groups that workflows assign forms to.
MANAGERS, OWNERS = "Managers", "Owners"


class ShopConfig(AppConfig):
    name = "project"
    label = "shop"
    verbose_name = "Shop"

    def ready(self) -> None:
        post_migrate.connect(create_groups, self)


def create_groups(using: str, **kwargs: Any) -> None:
    from django.contrib.auth.models import Group
    from django.db import connections

    if Group._meta.db_table in connections[using].introspection.table_names():
        for name in (MANAGERS, OWNERS):
            Group.objects.using(using).get_or_create(name=name)
