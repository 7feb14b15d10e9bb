"""The Django project, of one app, that our workflows and every contender's queries run in."""

import os

import django
from django.core.management import call_command

from ..work import ACCOUNTS


def set_up() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = f"{__name__}.settings"
    django.setup()


def create_tables() -> None:
    from .models import Account

    call_command("migrate", run_syncdb=True, verbosity=0)
    Account.objects.bulk_create(Account(pk=pk, name=f"Account {pk}") for pk in range(ACCOUNTS))
