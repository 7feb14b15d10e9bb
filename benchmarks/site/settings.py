import os
from datetime import timedelta

from psycopg.conninfo import conninfo_to_dict

from ..contenders import DATABASE, RETENTION, TASK_BACKEND

_options = conninfo_to_dict(os.environ[DATABASE])
_name = _options.pop("dbname")

DATABASES = {
    "default": {"ENGINE": "django.db.backends.postgresql", "NAME": _name, "OPTIONS": _options}
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["dbos_django", "benchmarks.site"]
SECRET_KEY = "nothing is signed"

if _backend := os.environ.get(TASK_BACKEND):
    TASKS = {"default": {"BACKEND": _backend}}
    INSTALLED_APPS = [_backend.partition(".")[0], "benchmarks.site"]

if _seconds := os.environ.get(RETENTION):
    DBOS = {"RETENTION": timedelta(seconds=float(_seconds))}
