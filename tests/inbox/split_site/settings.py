import json
import os

SECRET_KEY = "split"
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "dbos_django",
    "dbos_django.inbox",
    "tests.inbox.split_site",
]
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
    "engine": {"ENGINE": "django.db.backends.postgresql", **json.loads(os.environ["ENGINE_DB"])},
}
DBOS = {"DATABASE": "engine", "SITE_URL": "https://split.example"}
AUTH_USER_MODEL = "split_site.Member"
ROOT_URLCONF = "tests.inbox.split_site.__main__"
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
