"""A project's own tests, for Django's runner. They use every part of the app but the worker."""

import asyncio
import html
import re
import sys
import tempfile
from datetime import timedelta
from importlib import import_module
from pathlib import Path

from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import TestCase, TransactionTestCase

import dbos_django as dbos
from dbos_django import testing
from dbos_django.management.workflows import SUBCOMMANDS
from tests.support import admin
from tests.support.commands import add_worker, run
from tests.support.common import book, marks

PARCEL = "小包 📦"


@dbos.step(isolate=True, timeout=timedelta(days=90))
def pack(label):
    return Path("parcels") / label


@dbos.step(timeout=0.05)
async def dawdle():
    await asyncio.sleep(60)


@dbos.workflow
async def deliver():
    try:
        await dawdle()
    except dbos.StepTimeout:
        return "late"


@dbos.workflow
def order(label):
    book("ordered")
    dbos.write_stream("log", label)
    dbos.sleep(timedelta(days=30))
    return pack(label), deliver.start().result()


class Helpers(TestCase):
    def test_every_module_imports(self):
        package = Path(dbos.__file__).parent
        for path in package.rglob("*.py"):
            parts = path.relative_to(package.parent).with_suffix("").parts
            if "contrib" not in parts:  # Those import other packages, which would have to pretend.
                import_module(".".join(parts).removesuffix(".__init__"))
        assert "dbos_django.worker.supervisor" in sys.modules

    def test_a_workflow_runs(self):
        handle = order.start(PARCEL)
        testing.advance(timedelta(days=30))
        assert handle.result() == (Path("parcels", PARCEL), "late")
        assert list(dbos.read_stream(handle.id, "log")) == [PARCEL]
        with tempfile.NamedTemporaryFile() as file:
            # This is what > writes in Windows PowerShell.
            Path(file.name).write_text(run("export", handle.id).out, "utf-16")
            testing.assert_replays(file.name)

    def test_crashes_are_simulated(self):
        testing.assert_crash_safe(admin.greet, "you")


class Operating(TestCase):
    def setUp(self):
        add_worker()
        dbos.schedules.create("nightly", admin.saga, "0 2 * * *", timezone="Europe/Paris")
        admin.ran(admin.sale, "failed")
        admin.ran(admin.waiter, "waiting", PARCEL)

    def test_every_kind_of_admin_page_opens(self):
        self.client.force_login(User.objects.create_superuser("root"))
        seen, paths = set(), ["/admin/", "/inbox/"]
        for path in paths:
            if (page := path.partition("?")[0]) not in seen:
                seen.add(page)
                response = self.client.get(path, follow=True)
                assert response.status_code == 200, path
                links = re.findall(r'href="(/admin/dbos_[^"#]*)', response.text)
                paths += map(html.unescape, links)
        assert {admin.OVERVIEW, admin.url("failed"), admin.url("waiting")} <= seen
        admin.act(self.client, "cancel", ["waiting"])
        assert dbos.handle("waiting").status() == "CANCELLED"

    def test_every_subcommand_runs(self):
        lines = [
            *("list", "show failed", "export failed", "schedules", "check", "health"),
            *("start console.waiter --id new --delay 1h", "set-delay new 2h", "send new 1"),
            *(
                "set-attributes new a=1",
                "cancel new",
                "resume new",
                "fork failed",
                "rewind failed --yes",
            ),
            *("cancel failed", "retry new", "delete new", "prune --older-than 1d"),
        ]
        for line in lines:
            ran = run(line)
            assert ran.code == 0, (line, ran.error)
        for subcommand in SUBCOMMANDS:
            with self.assertRaises(SystemExit):  # noqa: PT027
                call_command("workflows", subcommand.name, "--help")
        call_command("workflows", "show", "waiting")  # To the real standard output.


class Committing(TransactionTestCase):
    databases = "__all__"
    serialized_rollback = True

    def test_a_caller_waits_and_listens(self):
        handle = order.start(PARCEL)
        with self.assertRaises(dbos.WaitTimeout):  # noqa: PT027
            handle.result(timeout=0.3)
        with self.assertRaises(dbos.WaitTimeout):  # noqa: PT027
            async_to_sync(handle.aresult)(timeout=0.1)
        testing.drain()
        assert marks("ordered") == [None]
