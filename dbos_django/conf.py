"""Reads the ``DBOS`` setting and fills in its defaults."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from functools import cache
from typing import Any

from django.conf import settings
from django.core.signals import setting_changed
from django.dispatch import receiver


@dataclass(frozen=True, kw_only=True)
class Config:
    """The values of the ``DBOS`` setting, with one lower-case field for each key."""

    database: str = "default"
    listen_database: str | None = None
    app_version: str | None = None
    app_name: str | None = None
    lease_seconds: float = 30
    retention: timedelta | None = None
    max_payload_bytes: int = 16 * 1024 * 1024
    serializer: str | None = None
    context: Sequence[str] = ()
    site_url: str | None = None
    runserver_worker: bool = False
    interop_schema: str = "dbos"

    @property
    def lease_ms(self) -> int:
        return round(self.lease_seconds * 1000)


KEYS = tuple(field.name.upper() for field in fields(Config))

SCHEMA_NAME_RULE = (
    "up to 63 bytes of letters, digits, underscores, hyphens, dots and spaces, and not one of "
    "Postgres's own names (public, information_schema, pg_...)"
)


def is_schema_name(value: object) -> bool:
    """Whether the value can name a schema. DBOS's clients put it into SQL without escaping it."""
    return (
        isinstance(value, str)
        and re.fullmatch(r"(?!pg_|public$|information_schema$)\w[\w .-]*", value) is not None
        and len(value.encode()) <= 63
    )


@cache
def config() -> Config:
    """Returns the current settings. It does not validate them, because the system checks do."""
    given = getattr(settings, "DBOS", {})
    return Config(**{key.lower(): given[key] for key in KEYS if key in given})


@receiver(setting_changed)
def _clear_cache(*, setting: str, **kwargs: Any) -> None:
    if setting == "DBOS":
        config.cache_clear()
