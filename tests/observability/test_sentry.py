"""Sentry's SDK with its default and Django integrations, in a real worker. Events go to a file."""

import asyncio
import gc
import json
import logging
import multiprocessing
import os
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from wsgiref.util import setup_testing_defaults

import django
import pytest
import sentry_sdk
from asgiref.sync import sync_to_async
from django.core.handlers.wsgi import WSGIHandler
from django.db import connections
from django.http import HttpResponse
from django.urls import path
from sentry_sdk.integrations.django import DjangoIntegration
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

import dbos_django as dbos
from dbos_django.background import start_thread
from tests.support.common import wait_for_status, wait_until

tasks = import_module("django.tasks" if django.VERSION >= (6, 0) else "django_tasks")
logger = logging.getLogger("shop")


def init(file, integrations=(), **options):
    class FileTransport(Transport):
        """It holds events back until it is flushed, as the real one does on a slow network."""

        def __init__(self, options):
            super().__init__(options)
            self.unsent = []

        def capture_envelope(self, envelope):
            self.unsent += [(item.type, json.loads(item.get_bytes())) for item in envelope.items]

        def flush(self, timeout, callback=None):
            with file.open("ab", buffering=0) as output:
                while self.unsent:
                    output.write(json.dumps(self.unsent.pop()).encode() + b"\n")

    os.environ["SENTRY_AGENT_HINTS"] = "0"
    sentry_sdk.init(
        dsn="http://key@sentry.invalid/1",
        transport=FileTransport,
        integrations=[DjangoIntegration(), *integrations],
        # Otherwise it imports the AI libraries that other tests use, which can take half a minute.
        auto_enabling_integrations=False,
        **options,
    )
    sentry_sdk.set_tag("shop", "main")


def sent(file, kind):
    items = map(json.loads, file.read_text().splitlines())
    return [payload for its_kind, payload in items if its_kind == kind]


def leave_traces(key):
    sentry_sdk.add_breadcrumb(category="test", message=key)
    sentry_sdk.set_tag(f"seen {key}", "yes")
    sentry_sdk.set_user({"id": key})


@dbos.step
def on_thread(key):
    leave_traces(key)


@dbos.step
def in_pool(key):
    leave_traces(key)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sentry_sdk.capture_message, "in_pool").result()


@dbos.step
async def on_loop(key):
    await asyncio.sleep(0.01)  # So that runs take turns.
    await sync_to_async(leave_traces)(key)


@dbos.step(retries=1, retry_delay=0)
def refuse(key):
    raise PermissionError(key)


@dbos.step(isolate=True)
def isolated(key):
    leave_traces(key)
    sentry_sdk.capture_message("isolated")


STEPS = {step.__name__: step for step in (on_thread, in_pool, on_loop)}


@dbos.workflow
def sync_failure(key, step):
    STEPS[step](key)
    refuse(key)


@dbos.workflow
async def async_failure(key, step):
    await STEPS[step](key)
    await refuse(key)


@dbos.workflow
def success(key):
    on_thread(key)
    isolated(key)


@dbos.workflow
def replayed():
    logger.error("Said once")
    dbos.recv("go")


@dbos.workflow
def crashes():
    crash_once()


@dbos.step
def crash_once():
    if not dbos.list_workflows(ids=["has crashed"]):
        replayed.using(id="has crashed", delay=3600).start()
        os._exit(7)


def failing_task(key):
    leave_traces(key)
    raise PermissionError(key)


@pytest.mark.parametrize("logs_are_events", [False, True], ids=["default", "as in version 2"])
def test_a_failure_is_one_event_with_only_its_own_runs_traces(
    start_worker, settings, tmp_path, logs_are_events
):
    settings.TASKS = {"default": {"BACKEND": "dbos_django.tasks.DurableBackend"}}
    task, file = tasks.task(failing_task), tmp_path / "events"
    integrations = [LoggingIntegration(event_level=logging.ERROR)] if logs_are_events else []
    worker = start_worker(
        "--processes=1", "--concurrency=4", prepare=lambda: init(file, integrations=integrations)
    )
    wait_for_status(crashes.start(), "SUCCESS")
    wait_for_status(waiting := replayed.start(), "SUSPENDED")
    dbos.send(waiting.id, None, "go")
    failures = {}
    for n in range(2):
        for workflow in (sync_failure, async_failure):
            for step in STEPS:
                key = f"{workflow.name} {step} {n}"
                failures[workflow.start(key, step).id] = key
        failures[task.enqueue(f"task {n}").id] = f"task {n}"
    wait_until(lambda: all(dbos.handle(id).status() == "ERROR" for id in failures))
    # Their steps fork a process that has those events waiting to be sent.
    successes = [success.using(id=f"success {n}").start(f"success {n}") for n in range(2)]
    dbos.gather([waiting, *successes], timeout=30)
    assert worker.stop() == 0

    events = sent(file, "event")
    errors = [event for event in events if "exception" in event]
    assert sorted(event["tags"]["dbos.workflow.id"] for event in errors) == sorted(failures)
    for event in errors:
        key = failures[event["tags"]["dbos.workflow.id"]]
        assert event["exception"]["values"][-1]["value"] == key
        assert event["transaction"] == event["tags"]["dbos.workflow.name"]
        assert key.startswith("task") or event["tags"]["dbos.step.name"] == "refuse"
        assert_has_only_traces_of(key, event)
    assert len({event["contexts"]["trace"]["trace_id"] for event in errors}) == len(errors)

    # The steps' own events.
    messages = [event for event in events if "message" in event]
    assert Counter(event["message"] for event in messages) == {"in_pool": 4, "isolated": 2}
    for event in messages:
        id = event["tags"]["dbos.workflow.id"]
        assert event["tags"]["dbos.step.name"] == event["message"]
        assert_has_only_traces_of(failures.get(id, id), event)

    lines = sorted(e["logentry"]["message"] for e in events if "logentry" in e and e not in errors)
    is_logged = logs_are_events or sentry_sdk.VERSION.startswith("2.")
    assert lines == ["Said once"] * is_logged + ["The process %d %s"]


def assert_has_only_traces_of(key, event):
    crumbs = event["breadcrumbs"]["values"]
    assert {crumb["message"] for crumb in crumbs if crumb.get("category") == "test"} == {key}
    assert [tag for tag in event["tags"] if tag.startswith("seen")] == [f"seen {key}"]
    assert (event["user"], event["tags"]["shop"]) == ({"id": key}, "main")


class Payload:
    """It is alive for as long as the frames of the step that made it."""

    alive = weakref.WeakSet()


@dbos.step
def note_an_error():
    Payload.alive.add(_payload := Payload())
    try:
        raise ConnectionError
    except ConnectionError as error:
        logger.warning("The bank is down", extra={"error": error})
        sentry_sdk.set_extra("error", error)


@dbos.step
def count_payloads():
    gc.collect()
    return len(Payload.alive)


def test_a_scope_that_holds_an_exception_ends_with_its_run(start_worker, tmp_path):
    start_worker("--processes=1", prepare=lambda: init(tmp_path / "events"))
    dbos.gather(note_an_error.start_many([()] * 50), timeout=30)
    assert count_payloads.start().result(30) < 25  # An idle thread may still hold its last run.


@dbos.step
def fail_beside_the_run():
    leave_traces("step")
    start_thread("service", lambda: logging.getLogger("dbos_django").error("It failed")).join()


def test_an_error_outside_any_run_has_only_the_projects_tags(start_worker, tmp_path):
    worker = start_worker("--processes=1", prepare=lambda: init(tmp_path / "events"))
    fail_beside_the_run.start().result(30)
    assert worker.stop() == 0
    assert [event.get("tags") for event in sent(tmp_path / "events", "event")] == [{"shop": "main"}]


def order(request):
    handle = replayed.start()
    dbos.send(handle.id, None, "go")
    return HttpResponse(handle.status())


urlpatterns = [path("", order)]


@pytest.mark.urls(__name__)
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_views_trace_has_the_engines_queries(transactional_db, settings, tmp_path):
    def read_spans():
        return [span for batch in sent(tmp_path / "events", "span") for span in batch["items"]]

    def serve():
        init(tmp_path / "events", traces_sample_rate=1)
        setup_testing_defaults(environ := {"HTTP_HOST": "testserver"})
        WSGIHandler()(environ, lambda status, headers: None).close()
        # The SDK's own thread may have taken the spans, and not yet given them to the transport.
        wait_until(lambda: sentry_sdk.flush() or any(span["is_segment"] for span in read_spans()))

    connections.close_all()
    # The SDK patches Django for good, so it gets a process of its own.
    (web := multiprocessing.get_context("fork").Process(target=serve)).start()
    web.join()
    assert web.exitcode == 0
    spans = read_spans()
    (view,) = (span for span in spans if span["is_segment"])
    queries = " ".join(span["name"] for span in spans if span["trace_id"] == view["trace_id"])
    assert all(name in queries for name in ("dbos_start", "dbos_send", "dbos_workflow_status"))
