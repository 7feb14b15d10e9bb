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
# For the harness's own looks at the database, which no proxy and no read-only spell disturbs.
DATABASES["direct"] = {
    **DATABASES["default"],
    "HOST": f"{os.environ['FAULTS_DIRECTORY']}/primary",
    "OPTIONS": {"options": "-c default_transaction_read_only=off"},
}
DBOS = {"LEASE_SECONDS": 2}

# Which code ``releases`` defines.
RELEASE = int(os.environ.get("FAULTS_RELEASE", "0"))
TYPO = os.environ.get("FAULTS_TYPO") == "True"
