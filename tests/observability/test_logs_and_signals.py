"""Signals, log records and the admins' mail."""

import logging
from functools import partial

import pytest
from django import VERSION
from django.core.mail.backends.locmem import EmailBackend
from django.db import transaction
from django.utils.log import DEFAULT_LOGGING, configure_logging

import dbos_django as dbos
from dbos_django import signals, testing
from dbos_django.models import OperationOutput
from dbos_django.observability.logs import MAILS_PER_MINUTE, WorkflowFilter
from tests.support.common import (
    gate,
    mark,
    marks,
    note,
    open_gate,
    result,
    row,
    wait_at_gate,
    wait_for_status,
    wait_until,
)

logger = logging.getLogger("observed")


@pytest.fixture
def connect():
    connected = []

    def connect(signal, receiver, **options):
        signal.connect(receiver, weak=False, **options)
        connected.append(partial(signal.disconnect, receiver, **options))

    yield connect
    for disconnect in connected:
        assert disconnect()


@pytest.fixture
def heard(connect):
    """A workflow's signals in any process, each with the status that its receiver saw."""

    def record(event, workflow_id, **kwargs):
        mark(f"heard {workflow_id}", [event, row(workflow_id).status])

    for event in ("started", "recovered", "succeeded", "failed", "cancelled", "blocked"):
        connect(getattr(signals, f"workflow_{event}"), partial(record, event))
    return lambda handle: [tuple(entry) for entry in marks(f"heard {handle.id}")]


def events(entries):
    return [event for event, _ in entries]


@dbos.step(name="talk")
def talk():
    logger.warning("in a step")


@dbos.workflow(name="observed.journey", aliases=["observed.trip"])
def journey():
    logger.warning("first")
    talk()
    logger.warning("second")
    try:
        dbos.recv("go")
    finally:
        logger.warning("third")
    note("passed")
    gate("journey")
    logger.warning("last")


@dbos.step(name="explode", retries=1, retry_delay=0)
def explode():
    raise ValueError("the till is empty")


@dbos.workflow(name="observed.doomed")
def doomed():
    explode()


@dbos.workflow
def idle():
    dbos.recv()


def travel(start_worker, **options):
    """Takes ``journey`` through a suspension and a crash, so that it is replayed twice."""
    first = start_worker(**options)
    handle = journey.using(id="j").start()
    wait_for_status(handle, "SUSPENDED")
    dbos.send(handle.id, None, "go")
    wait_at_gate("journey")
    wait_until(lambda: "waits for" in first.log)  # Reports are in order, so the start's is out.
    first.kill()
    open_gate("journey")
    second = start_worker(**options)
    result(handle)
    assert second.stop() == 0
    return handle, first.log + second.log


def test_signals_and_lines_come_once_across_a_suspension_and_a_crash(start_worker, heard, settings):
    settings.DBOS = {"LEASE_SECONDS": 1}

    def log_with_fields():
        style = "{name}|{workflow_name}|{workflow_id}|{step_id}|{step_name}|{message}"
        logging.basicConfig(format=style, style="{")

    handle, log = travel(start_worker, prepare=log_with_fields)
    assert events(heard(handle)) == ["started", "recovered", "succeeded"]
    assert heard(handle)[-1] == ("succeeded", "SUCCESS")

    def lines(name):
        prefix = f"{name}|observed.journey|j|"
        return [line.removeprefix(prefix) for line in log.splitlines() if line.startswith(prefix)]

    assert lines("observed") == [
        "None|None|first",
        "1|talk|in a step",
        "None|None|second",
        "None|None|third",
        "None|None|last",
    ]
    words = [line.split()[2] for line in lines("dbos_django")]
    assert words == ["started", "waits", "continues", "succeeded"]
    assert "dbos_django|None|None|None|None|Worker" in log


@dbos.step(name="atalk")
async def atalk():
    logger.warning("in an async step")


@dbos.workflow
async def ajourney():
    logger.warning("first", extra={"step_name": "mine"})
    await atalk()
    await talk()
    await dbos.asleep(60)
    logger.warning("last")


@pytest.mark.django_db
def test_the_filter_works_on_any_handler_and_keeps_a_callers_own_fields(caplog, monkeypatch):
    monkeypatch.setattr(caplog.handler, "filters", [WorkflowFilter()])
    logger.warning("outside")
    ajourney.using(id="a").start()
    testing.advance(61)
    assert [
        (r.msg, r.workflow_id, r.step_name) for r in caplog.records if r.name == "observed"
    ] == [
        ("outside", None, None),
        ("first", "a", "mine"),
        ("in an async step", "a", "atalk"),
        ("in a step", "a", "talk"),
        ("last", "a", None),
    ]


def test_a_failure_is_told_after_its_commit_with_each_attempt(start_worker, heard, connect):
    def on_attempt(step, attempt, exception, **kwargs):
        mark("attempt", [step, attempt, str(exception)])

    connect(signals.step_attempted, on_attempt)
    connect(signals.workflow_failed, lambda exception, **kwargs: mark("error", repr(exception)))
    worker = start_worker()
    handle = doomed.start()
    wait_for_status(handle, "ERROR")
    worker.stop()
    assert events(heard(handle)) == ["started", "failed"]
    assert heard(handle)[-1] == ("failed", "ERROR")
    assert marks("error") == ["ValueError('the till is empty')"]
    assert marks("attempt") == [["explode", n, "the till is empty"] for n in (1, 2)]


def test_a_cancel_is_told_only_if_it_commits(transactional_db, heard):
    handle = idle.start()
    with transaction.atomic():
        dbos.cancel(handle.id)
        transaction.set_rollback(True)
    with transaction.atomic():
        dbos.cancel(handle.id)
        assert heard(handle) == []
    dbos.cancel(handle.id)
    assert heard(handle) == [("cancelled", "CANCELLED")]


@dbos.workflow
def canceller(id):
    dbos.cancel(id)
    dbos.recv()


def test_a_cancel_from_a_body_or_a_deadline_is_told_once(heard, start_worker):
    worker = start_worker()
    target, overdue = idle.using(delay=3600).start(), idle.using(timeout=0.2).start()
    handle = canceller.start(target.id)
    wait_for_status(handle, "SUSPENDED")
    dbos.send(handle.id, None)
    result(handle)
    wait_for_status(overdue, "CANCELLED")
    worker.stop()
    assert heard(target) == [("cancelled", "CANCELLED")]
    assert events(heard(overdue)).count("cancelled") == 1


@dbos.workflow
def outlived():
    gate("outlived")


def test_a_run_that_has_lost_its_workflow_signals_no_success(heard, start_worker):
    worker = start_worker()
    handle = outlived.start()
    wait_at_gate("outlived")
    dbos.cancel(handle.id)
    open_gate("outlived")
    worker.stop()
    assert sorted(events(heard(handle))) == ["cancelled", "started"]
    assert "succeeded" not in worker.log


@pytest.mark.django_db
def test_a_blocked_workflow_is_an_error(heard, caplog):
    handle = journey.start()
    testing.drain()
    OperationOutput.objects.update(function_name="renamed")
    dbos.send(handle.id, None, "go")
    testing.drain()
    assert heard(handle)[1:] == [("blocked", "SUSPENDED")]
    (record,) = [record for record in caplog.records if record.levelname == "ERROR"]
    assert record.workflow_id == handle.id
    assert "recorded renamed, now talk" in record.getMessage()


@pytest.mark.django_db
@pytest.mark.parametrize("sender", [journey, "observed.journey"])
def test_a_receiver_can_choose_a_workflow_whichever_name_started_it(connect, sender):
    names = []
    connect(signals.workflow_started, lambda name, **kwargs: names.append(name), sender=sender)
    for workflow in (journey, idle, dbos.named("observed.trip")):
        workflow.start()
    testing.drain()
    assert names == ["observed.journey"] * 2


@pytest.mark.django_db
def test_a_receiver_that_raises_harms_neither_the_workflow_nor_other_receivers(
    connect, request, caplog
):
    connect(signals.workflow_started, lambda **kwargs: 1 / 0)
    heard = request.getfixturevalue("heard")
    handle = idle.start()
    dbos.send(handle.id, None)
    testing.drain()
    assert events(heard(handle)) == ["started", "succeeded"]
    (record,) = [r for r in caplog.records if r.name == "dbos_django" and r.exc_info]
    assert record.exc_info[0] is ZeroDivisionError


def with_mail(start_worker, settings, project_logging):
    def prepare():
        def keep(self, messages):
            mark("mail", [messages[0].subject, messages[0].body])

        EmailBackend.send_messages = keep
        configure_logging("logging.config.dictConfig", project_logging)

    settings.ADMINS = [("Ann", "ann@example.com")] if VERSION < (6,) else ["ann@example.com"]
    return start_worker(prepare=prepare)


def mails_after(worker, handles):
    for handle in handles:
        wait_for_status(handle, "ERROR")
    assert worker.stop() == 0
    return marks("mail")


def test_a_failure_reaches_the_admins_under_djangos_default_logging(start_worker, settings):
    worker = with_mail(start_worker, settings, {})
    ((subject, body),) = mails_after(worker, [doomed.using(id="d").start()])
    assert subject.endswith("ERROR: observed.doomed 'd' failed with ValueError in step explode")
    for text in (body, worker.log):
        assert 'raise ValueError("the till is empty")' in text


@dbos.workflow
def broken():
    raise KeyError


def test_a_flood_of_failures_hides_no_other_workflows_mail(start_worker, settings):
    worker = with_mail(start_worker, settings, {})
    flood = broken.start_many([()] * (MAILS_PER_MINUTE + 5))
    dbos.gather(flood, return_exceptions=True, timeout=30)
    assert len(mails_after(worker, [doomed.start()])) == MAILS_PER_MINUTE + 1
    assert worker.log.count("failed with KeyError") == len(flood)


@pytest.mark.parametrize(
    ("loggers", "count"),
    [({"": {"handlers": ["mail_admins"]}}, 1), ({"dbos_django": {"handlers": ["console"]}}, 0)],
)
def test_a_projects_own_handlers_decide_about_mail(start_worker, settings, loggers, count):
    worker = with_mail(start_worker, settings, DEFAULT_LOGGING | {"loggers": loggers})
    assert len(mails_after(worker, [doomed.start()])) == count


def test_with_debug_on_no_mail_is_sent(start_worker, settings):
    settings.DEBUG = True
    assert mails_after(with_mail(start_worker, settings, {}), [doomed.start()]) == []
