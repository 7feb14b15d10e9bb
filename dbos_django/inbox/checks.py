"""Registers the inbox's system checks."""

from typing import Any

from django.core import checks
from django.db import router

from ..checks import check_settings
from ..conf import config


def _has_valid_settings() -> bool:
    return not any(message.is_serious() for message in check_settings())


@checks.register("dbos")
def check_router(**kwargs: Any) -> list[checks.CheckMessage]:
    if not _has_valid_settings() or router.allow_migrate(alias := config().database, "dbos_inbox"):
        return []
    return [
        checks.Error(
            f"A database router keeps the inbox's tables out of {alias!r}.",
            hint=f"Have its allow_migrate() return True for the app 'dbos_inbox' on {alias!r}.",
            id="dbos_inbox.E001",
        )
    ]


@checks.register("dbos", deploy=True)
def check_site_url(**kwargs: Any) -> list[checks.CheckMessage]:
    if not _has_valid_settings() or config().site_url:
        return []
    return [
        checks.Warning(
            "The inbox has to guess the site's address for the links in its mails.",
            hint='Set DBOS["SITE_URL"], for example to "https://example.com".',
            id="dbos_inbox.W001",
        )
    ]
