import os
from pathlib import Path

os.environ.setdefault("POSTGRES_DIR", str(Path(__file__).parent.parent / ".data/postgres-tests"))
os.environ.setdefault("POSTGRES_MAX_CONNECTIONS", "500")
os.environ.setdefault("GATEWAY_FAILURE_RATE", "0")

from project.settings import *  # noqa: F403
from project.settings import DATABASES, INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "tests.app"]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
# Two test runs can share one server.
DATABASES["default"]["TEST"] = {"NAME": f"test_{os.getpid()}"}
