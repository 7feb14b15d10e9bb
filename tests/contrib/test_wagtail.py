"""Wagtail's own tasks on our backend. It takes them from django-tasks, on Django 6 too."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from django.conf import settings


@pytest.mark.skipif(
    sys.version_info[:2] != (3, 13) and not find_spec("wagtail"),
    reason="requirements.txt installs Wagtail only on Python 3.13",
)
def test_a_worker_updates_the_indexes_and_deletes_files(empty_database, tmp_path):
    environment = os.environ | {
        "DJANGO_SETTINGS_MODULE": "tests.contrib.wagtail_site.settings",
        "WAGTAIL_DATABASE": json.dumps(empty_database),
        "WAGTAIL_MEDIA": str(tmp_path),
    }
    subprocess.run(
        [sys.executable, "-m", "tests.contrib.wagtail_site"],
        cwd=settings.BASE_DIR,
        env=environment,
        timeout=120,
        check=True,
    )
