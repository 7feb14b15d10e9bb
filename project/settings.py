"""The shop's settings. The environment can change these:

DATABASE_URL              A Postgres to use. Unset, an embedded one runs while it is needed.
POSTGRES_DIR              The embedded server's folder (.data/postgres).
POSTGRES_BIN              Another version's programs to run it with, and with another folder.
POSTGRES_MAX_CONNECTIONS  Its connection limit (100), set by whichever process starts it.
SECRET_KEY                Unset, a random one is kept in .data/.
DEBUG, ALLOWED_HOSTS      As in Django.
SITE_URL                  The address in the links of mails (http://127.0.0.1:8000).
GATEWAY_FAILURE_RATE      The share of the pretend gateway's answers that get lost (0.3).
"""

from pathlib import Path

import django
import environ

from project.postgres import Cluster
from project.secret import stored_secret

BASE_DIR = Path(__file__).resolve().parent.parent
DATA_DIR = BASE_DIR / ".data"

env = environ.Env()

DEBUG = env.bool("DEBUG", default=False)
SECRET_KEY = env.str("SECRET_KEY", default="") or stored_secret(DATA_DIR / "secret_key")
ALLOWED_HOSTS = env.list("ALLOWED_HOSTS", default=["127.0.0.1", "localhost"])

DATABASE_URL = env.str("DATABASE_URL", default="")
if not DATABASE_URL:
    DATABASE_URL = Cluster(
        env.str("POSTGRES_DIR", default=str(DATA_DIR / "postgres")),
        {"max_connections": env.int("POSTGRES_MAX_CONNECTIONS", default=100)},
        env.str("POSTGRES_BIN", default=""),
    ).join()

database = env.db_url_config(DATABASE_URL)
# A socket's ?host= arrives among the options, where `manage.py dbshell` would not see it.
database["HOST"] = database.setdefault("OPTIONS", {}).pop("host", database["HOST"])
database["PORT"] = database["OPTIONS"].pop("port", database["PORT"])
# A view's writes, and the workflows that it starts, commit together or not at all.
DATABASES = {"default": {**database, "ATOMIC_REQUESTS": True}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
MIGRATION_MODULES = {"shop": "migrations"}

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "dbos_django",
    "dbos_django.inbox",
    "project.apps.ShopConfig",
]

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]

ROOT_URLCONF = "project.urls"
WSGI_APPLICATION = "project.wsgi.application"
STATIC_URL = "static/"
TIME_ZONE = "UTC"

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [BASE_DIR / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    },
]

# With DEBUG off Django prints no errors, and the order page's polling would fill the screen.
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler", "level": "ERROR"}},
    "loggers": {
        "django.request": {"handlers": ["stderr"]},
        "django.server": {"handlers": ["stderr"], "propagate": False},
    },
}

# Mail is printed in the worker's output. Django 6.1 renamed the setting.
if django.VERSION >= (6, 1):
    MAILERS = {"default": {"BACKEND": "django.core.mail.backends.console.EmailBackend"}}
else:
    EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
DEFAULT_FROM_EMAIL = "shop@example.com"
DBOS = {"SITE_URL": env.str("SITE_URL", default="http://127.0.0.1:8000")}

GATEWAY_FAILURE_RATE = env.float("GATEWAY_FAILURE_RATE", default=0.3)
