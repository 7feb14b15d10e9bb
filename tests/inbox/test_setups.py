"""Projects that are set up differently from the shop."""

import json
import os
import subprocess
import sys

import pytest
from django.conf import settings as project

import dbos_django as dbos
from dbos_django import context, inbox
from tests.contrib.conftest import empty_database  # noqa: F401
from tests.support.inbox import titles, waiting


def test_a_custom_user_model_in_another_database(empty_database):
    environment = os.environ | {
        "DJANGO_SETTINGS_MODULE": "tests.inbox.split_site.settings",
        "ENGINE_DB": json.dumps(empty_database),
    }
    ran = subprocess.run(
        [sys.executable, "-m", "tests.inbox.split_site"],
        cwd=project.BASE_DIR,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert ran.stdout.strip() == "ann@example.com", ran.stderr[-5000:]


class Tenant(context.Language):
    name = "red"

    def capture(self):
        return self.name


def test_a_user_with_the_same_key_in_another_tenant_sees_nothing(ann, settings, monkeypatch):
    settings.DBOS = {"CONTEXT": [f"{__name__}.Tenant"]}
    monkeypatch.setattr("dbos_django.inbox.people._TENANT_HOOK", f"{__name__}.Tenant")
    waiting()
    assert titles(ann) == ["Review it"]
    monkeypatch.setattr(Tenant, "name", "blue")
    assert titles(ann) == []


def test_without_the_app_the_error_says_what_to_add(monkeypatch):
    monkeypatch.setattr("django.apps.apps.is_installed", lambda name: False)
    with pytest.raises(dbos.SetupError, match="INSTALLED_APPS"):
        inbox.assign  # noqa: B018
