"""What the tests of ``manage.py workflows`` share."""

import io
import json
import shlex
import socket
from decimal import Decimal
from typing import NamedTuple

from django.core.management import CommandError, call_command

import dbos_django as dbos
from dbos_django.models import Worker

slow = dbos.Queue("command-slow")


class Ran(NamedTuple):
    code: int
    out: str
    error: str

    @property
    def data(self):
        return json.loads(self.out)


def run(line, *more):
    out, err = io.StringIO(), io.StringIO()
    try:
        call_command("workflows", *shlex.split(line), *more, stdout=out, stderr=err)
    except CommandError as error:
        return Ran(error.returncode, out.getvalue(), str(error))
    return Ran(0, out.getvalue(), err.getvalue())


@dbos.step(name="charge", retries=1, retry_delay=600)
def charge(fails):
    if fails:
        raise ConnectionError(fails)
    return Decimal("9.50")


@dbos.workflow(name="command.purchase")
def purchase(fails=None):
    charge(fails)
    return dbos.recv("address")


def add_worker(id="w", **fields):
    defaults = {"host": socket.gethostname(), "pid": 1, "concurrency": 1, "lease_ms": 30_000}
    Worker.objects.create(id=id, **defaults | {"workflow_names": ["planted"]} | fields)
