import json
import os

SECRET_KEY = "tests"
INSTALLED_APPS = [
    "dbos_django",
    "wagtail.documents",
    "wagtail.search",
    "wagtail.users",
    "wagtail.admin",
    "wagtail",
    "taggit",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.postgres",
]
DATABASES = {
    "default": json.loads(os.environ["WAGTAIL_DATABASE"])
    | {"ENGINE": "django.db.backends.postgresql"}
}
# Wagtail's migrations are slow, and the test needs only its tables.
MIGRATION_MODULES = dict.fromkeys(
    [
        "wagtaildocs",
        "wagtailsearch",
        "wagtailusers",
        "wagtailadmin",
        "wagtailcore",
        "taggit",
        "auth",
        "contenttypes",
    ]
)
MEDIA_ROOT = os.environ["WAGTAIL_MEDIA"]
STATIC_URL, WAGTAILADMIN_BASE_URL = "static/", "http://localhost"
TASKS = {"default": {"BACKEND": "dbos_django.tasks.DurableBackend"}}
