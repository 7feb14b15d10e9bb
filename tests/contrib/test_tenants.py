"""The hook for django-tenants, in a real project with a real worker."""

import json
import os
import subprocess
import sys

import pytest
from django.conf import settings

PLACES = """
    plain transactional in_thread in_pool in_fork in_own_loop async_orm to_thread isolated
    isolated_async starts starts_async child compensation
"""


def written(schemas, places):
    return sorted(
        f"{schema} {body} {place}"
        for schema in schemas
        for body in ("sync", "async")
        for place in places
    )


@pytest.mark.parametrize("limit_set_calls", ["", "1"])
def test_every_write_goes_to_the_schema_that_started_the_workflow(empty_database, limit_set_calls):
    environment = os.environ | {
        "DJANGO_SETTINGS_MODULE": "tests.contrib.tenant_site.settings",
        "TENANT_DATABASE": json.dumps(empty_database),
        "TENANT_LIMIT_SET_CALLS": limit_set_calls,
    }
    ran = subprocess.run(
        [sys.executable, "-m", "tests.contrib.tenant_site"],
        cwd=settings.BASE_DIR,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert ran.returncode == 0, ran.stderr[-5000:]
    schemas = ("red", "public", "blue")
    expected = {schema: written([schema], PLACES.split()) for schema in schemas}
    expected["elsewhere"] = written(schemas, ["wanders"])
    assert json.loads(ran.stdout.splitlines()[-1]) == expected
