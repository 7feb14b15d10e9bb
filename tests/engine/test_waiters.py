"""Waiters outside a workflow: one poll for all of them, which needs no notification."""

import asyncio
import re

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection

import dbos_django as dbos
from dbos_django.db.notifications import notifier
from dbos_django.models import WorkflowStatus
from tests.support.common import PATIENCE

pytestmark = pytest.mark.django_db(transaction=True)

EACH = 5
#: Straight into the tables, so that nobody is told.
CHANGES = """
    UPDATE dbos_workflow_status SET status = 'CANCELLED' WHERE workflow_uuid LIKE 'result%';
    INSERT INTO dbos_workflow_events (workflow_uuid, key, value, serialization)
    SELECT workflow_uuid, 'k', '1', 'portable_json' FROM dbos_workflow_status;
    INSERT INTO dbos_streams (workflow_uuid, key, "offset", value, serialization)
    SELECT workflow_uuid, 'k', 0, '2', 'portable_json' FROM dbos_workflow_status;
    INSERT INTO dbos_workflow_status (workflow_uuid, name, status)
    SELECT 'un' || workflow_uuid, name, status FROM dbos_workflow_status
"""


@pytest.fixture
def statements():
    names = []

    def keep(execute, sql, *rest):
        names.extend(re.findall(r"dbos:(\w+)", sql))
        return execute(sql, *rest)

    with connection.execute_wrapper(keep):
        yield names


@pytest.mark.parametrize("notifications", [True, False])
def test_waiters_share_one_poll_that_wakes_every_kind(statements, monkeypatch, notifications):
    if not notifications:
        never = property(lambda self: False, lambda self, value: None)
        monkeypatch.setattr(type(notifier), "listening", never, raising=False)
    WorkflowStatus.objects.bulk_create(
        WorkflowStatus(pk=f"{kind}{n}", name="elsewhere", status="ENQUEUED")
        for kind in ("result", "event", "stream")
        for n in range(EACH)
    )

    def waits(n):
        yield dbos.handle(f"result{n}").aresult()
        yield dbos.handle(f"unresult{n}").aresult(wait_for_start=True)
        yield dbos.aget_event(f"event{n}", "k")
        yield dbos.aread_stream_value(f"stream{n}", "k", 0)

    async def view():
        async with asyncio.timeout(PATIENCE):
            calls = [call for n in range(EACH) for call in waits(n)]
            waiting = asyncio.gather(*calls, return_exceptions=True)
            while statements[-2:] != ["waits_over"] * 2:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            await sync_to_async(lambda: connection.cursor().execute(CHANGES))()
            return await waiting

    found = [type(v) if isinstance(v, Exception) else v for v in async_to_sync(view)()]
    assert found == [dbos.WorkflowCancelled, dbos.WorkflowCancelled, 1, 2] * EACH
