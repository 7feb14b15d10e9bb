import os

from project.postgres import PORT

SECRET_KEY = "faults"
INSTALLED_APPS = ["dbos_django", "tests.faults"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": "postgres",
        "USER": "postgres",
        "HOST": os.environ["FAULTS_HOST"],
        "PORT": PORT,
    }
}
# For the harness's own looks at the database, which no proxy disturbs.
DATABASES["direct"] = {**DATABASES["default"], "HOST": os.environ["FAULTS_SOCKETS"]}
DBOS = {"LEASE_SECONDS": 2}
