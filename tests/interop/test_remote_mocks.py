"""``mock_remote`` lets a test run a workflow that calls a DBOS application, without one."""

import pytest

import dbos_django as dbos
from dbos_django import testing
from dbos_django.interop import remote
from dbos_django.interop.testing import mock_remote

pytestmark = pytest.mark.django_db

charge = remote("charge", "billing", database="not configured")
refund = remote("refund", "billing", database="not configured")
export = remote("export", "reports")


@dbos.workflow
def pay(amount):
    try:
        return charge(amount, currency="EUR")
    except dbos.RemoteError as error:
        return [error.name, refund(amount)]


@dbos.workflow
def supervise():
    job = export.using(dedup_key="nightly").start()
    dbos.send(job, dbos.get_event(job, "rows"), "limit")
    try:
        return [job.result(timeout=3600), list(dbos.read_stream(job, "log"))]
    except dbos.WaitTimeout:
        return dbos.cancel(job) == [job.id]


def test_the_mock_gives_the_outcome():
    with mock_remote(charge, return_value="receipt") as charged:
        assert testing.run(pay, 7) == "receipt"
        charged.assert_called_once_with(7, currency="EUR")
        testing.assert_crash_safe(pay, 7)
    with mock_remote(charge, side_effect=KeyError("card")):
        with mock_remote(refund, return_value=True):
            assert testing.run(pay, 7) == ["KeyError", True]
        with pytest.raises(AssertionError, match="Give it a mock_remote"):
            testing.run(pay, 7)


def test_a_mocked_workflow_can_run_until_the_test_ends_it():
    with mock_remote(export, ends=False, events={"rows": 3}, streams={"log": ["a"]}) as exported:
        handle = supervise.start()
        testing.drain()
        (job,) = exported.started
        assert job.messages == [("limit", 3)]
        assert not export.using(dedup_key="nightly").start().created
        job.succeed("done")
        testing.drain()
        assert handle.result() == ["done", ["a"]]
        assert testing.run(supervise) is True  # This time the hour is skipped.
        assert exported.started[1].status == "CANCELLED"
