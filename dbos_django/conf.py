"""Reads the ``DBOS`` setting and fills in its defaults."""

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

    @property
    def lease_ms(self) -> int:
        return round(self.lease_seconds * 1000)


KEYS = tuple(field.name.upper() for field in fields(Config))


@cache
def config() -> Config:
    """Returns the current settings. It does not validate them, because the system checks do."""
    given = getattr(settings, "DBOS", {})
    return Config(**{key.lower(): given[key] for key in KEYS if key in given})


@receiver(setting_changed)
def _clear_cache(*, setting: str, **kwargs: Any) -> None:
    if setting == "DBOS":
        config.cache_clear()
