"""What becomes of queued steps and the items of maps when their caller starts over."""

import asyncio

import pytest

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import WorkflowStatus
from tests.support.common import marks, note

pytestmark = pytest.mark.django_db

polling = dbos.Queue("polling")


@dbos.step
def poll(number):
    return number


@dbos.workflow
def poller(rounds):
    assert dbos.map(poll, [1, 2]) == [1, 2]
    assert poll.using(queue=polling)(3) == 3
    if rounds > 1:
        dbos.continue_as_new(rounds - 1)


def test_a_loop_keeps_only_the_jobs_and_the_maps_of_its_latest_round():
    handle = poller.start(4)
    testing.drain()
    assert handle.status() == "SUCCESS"
    assert WorkflowStatus.objects.filter(name=poll.job.name).count() == 3
    assert handle.progress().map == dbos.MapProgress(done=2, failed=0, total=2)


@dbos.workflow
def slow_item(number):
    dbos.sleep(10)
    note("items", number)


@dbos.workflow
async def leave_a_map(is_first):
    if is_first:
        task = asyncio.ensure_future(dbos.amap(slow_item, range(3), concurrency=1))
        await asyncio.wait([task], timeout=5)
        dbos.continue_as_new(False)


def test_continue_as_new_begins_no_more_items_of_a_map_that_it_leaves():
    leave_a_map.start(True)
    testing.advance(60)
    assert marks("items") == [0]
