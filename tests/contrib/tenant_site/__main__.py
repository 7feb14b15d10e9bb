"""Runs the workflows for each tenant, and prints the groups that each schema then has."""

import json
import subprocess
import sys

import django
from django.core.management import call_command

django.setup()

from django.contrib.auth.models import Group  # noqa: E402
from django_tenants.utils import schema_context  # noqa: E402

from .models import Tenant  # noqa: E402
from .workflows import everywhere, everywhere_async  # noqa: E402

call_command("migrate_schemas", shared=True, run_syncdb=True, verbosity=0)
for name in ("red", "blue", "elsewhere"):
    Tenant(schema_name=name).save(verbosity=0)

handles = []
for name in ("red", "public", "blue"):
    with schema_context(name):
        handles += [everywhere.start(f"{name} sync"), everywhere_async.start(f"{name} async")]

# With two threads, each one serves every tenant in turn.
command = [sys.executable, "-m", "django", "runworkflows", "--burst", "--concurrency=2"]
subprocess.run(command, check=True, timeout=90, stdout=sys.stderr)
for handle in handles:
    handle.result(timeout=1)

groups = {}
for name in ("red", "public", "blue", "elsewhere"):
    with schema_context(name):
        groups[name] = sorted(Group.objects.values_list("name", flat=True))
print(json.dumps(groups))
