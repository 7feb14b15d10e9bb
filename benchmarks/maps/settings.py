"""The settings that the worker and the measuring process share."""

from ..site.settings import DATABASES, DEFAULT_AUTO_FIELD, SECRET_KEY

__all__ = ["DATABASES", "DEFAULT_AUTO_FIELD", "SECRET_KEY"]

INSTALLED_APPS = ["dbos_django", "benchmarks.maps"]
