"""The released commits, and a project with a database that one of them has migrated."""

import os
import subprocess
import tarfile
from contextlib import contextmanager

import django
import pytest
from django.db import connection

from tests.e2e.deployments.site import ROOT, Site, connected_to
from tests.support.programs import missing, need

#: Add each release's commit, and never remove one.
RELEASES = ["13653b4"]

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    *(["django_tasks"] if django.VERSION < (6, 0) else []),
    "dbos_django",
    "dbos_django.interop",
    "tests.app",
    "tests.e2e.upgrade",
]


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """A folder that holds the release's own ``dbos_django``."""
    return extract(request.param, tmp_path_factory.mktemp(request.param), "dbos_django")


def extract(commit, folder, *paths):
    git = [need("git"), "-C", ROOT]
    if subprocess.run(
        [*git, "cat-file", "-e", commit], capture_output=True, check=False
    ).returncode:
        missing(f"a git clone whose history includes commit {commit}")
    archive = folder / "release.tar"
    subprocess.run([*git, "archive", f"--output={archive}", commit, *paths], check=True)
    with tarfile.open(archive) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)  # New in Python 3.11.4.
        files.extractall(folder)
    return folder


@contextmanager
def project_on(release, **dbos_settings):
    """This process uses the project's database meanwhile. ``upgrade`` changes the code."""
    name = f"upgrade_{os.getpid()}"
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE DATABASE {name} TEMPLATE template0")
    try:
        with connected_to(NAME=name), Site(release) as site:
            site.configure(
                INSTALLED_APPS=INSTALLED_APPS,
                # Only this process shows the admin, so the project lacks what its checks ask for.
                SILENCED_SYSTEM_CHECKS=[f"admin.E{n}" for n in (403, 406, 408, 409, 410)],
                TASKS={"default": {"BACKEND": "dbos_django.tasks.DurableBackend"}},
                DBOS={"CONTEXT": ["tests.e2e.upgrade.values.Tenant"], **dbos_settings},
            )
            site.manage("migrate", "--run-syncdb")
            yield site
    finally:
        with connection.cursor() as cursor:
            cursor.execute(f"DROP DATABASE {name} (FORCE)")


def script(site, module, call):
    """The arguments of a command that makes this call, once it has checked whose code it runs."""
    check = f"import dbos_django; assert dbos_django.__file__.startswith({str(site.code)!r})"
    return "shell", "-v0", "-c", f"{check}; from tests.e2e.upgrade import {module}; {module}.{call}"


def upgrade(site):
    """Processes that start from now on run today's code."""
    site.code = ROOT
