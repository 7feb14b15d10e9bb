"""The settings of the site that the worker and the web server share."""

from ..site.settings import DATABASES, DEFAULT_AUTO_FIELD, SECRET_KEY

__all__ = ["DATABASES", "DEFAULT_AUTO_FIELD", "SECRET_KEY"]

ALLOWED_HOSTS = ["localhost"]
INSTALLED_APPS = ["dbos_django", "benchmarks.agents"]
MIDDLEWARE = ["django.middleware.security.SecurityMiddleware"]
ROOT_URLCONF = "benchmarks.agents.urls"
