"""The settings of every contender that uses Django. Environment variables choose among them."""

import os
from datetime import timedelta

import django
from psycopg.conninfo import conninfo_to_dict

from ..contenders import DATABASE, PEER, RETENTION, SHOP, TASK_BACKEND

_options = conninfo_to_dict(os.environ[DATABASE])
_name = _options.pop("dbname")
# With a connection for each of a peer's threads, Postgres would refuse most of them.
_pool = {"pool": {"min_size": 1, "max_size": 8, "timeout": 120}} if PEER in os.environ else {}

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _name,
        "OPTIONS": {**_options, **_pool},
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["benchmarks.site"] if PEER in os.environ else ["dbos_django", "benchmarks.site"]
SECRET_KEY = "nothing is signed"

if _backend := os.environ.get(TASK_BACKEND):
    TASKS = {"default": {"BACKEND": _backend}}
    INSTALLED_APPS = [_backend.partition(".")[0], "benchmarks.site"]

if _seconds := os.environ.get(RETENTION):
    DBOS = {"RETENTION": timedelta(seconds=float(_seconds))}

if SHOP in os.environ:
    # The shop's models need dbos_django, even where DBOS runs the checkout.
    INSTALLED_APPS = [
        "django.contrib.auth",
        "django.contrib.contenttypes",
        "dbos_django",
        "dbos_django.inbox",
        "project.apps.ShopConfig",
        "benchmarks.site",
    ]
    MIGRATION_MODULES = {"shop": "migrations"}
    GATEWAY_FAILURE_RATE = 0
    if django.VERSION >= (6, 1):
        MAILERS = {"default": {"BACKEND": "django.core.mail.backends.locmem.EmailBackend"}}
    else:
        EMAIL_BACKEND = "django.core.mail.backends.locmem.EmailBackend"
