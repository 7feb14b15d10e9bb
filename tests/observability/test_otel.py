"""One trace from the view through queues, steps and recoveries."""

import asyncio
import json

import pytest
from dbos import DBOSClient, DBOSPortableJSONSerializer
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

import dbos_django as dbos
from dbos_django import testing
from dbos_django.observability import otel
from tests.support.common import (
    book,
    gate,
    note,
    open_gate,
    result,
    row,
    wait_at_gate,
    wait_for_status,
)
from tests.support.interop import add, database_url, schema  # noqa: F401

packing = dbos.Queue("traced-packing")


class Spans:
    """What any process has exported."""

    def __init__(self, path, tracer):
        self.path, self.span = path, tracer.start_as_current_span

    def all(self):
        return [json.loads(line) for line in self.path.read_text().splitlines()]

    def named(self, name):
        return [span for span in self.all() if span["name"] == name]

    def traces(self):
        return {span["context"]["trace_id"] for span in self.all()}

    def edges(self):
        names = {span["context"]["span_id"]: span["name"] for span in self.all()}
        return [(names.get(span["parent_id"]), span["name"]) for span in self.all()]


@pytest.fixture
def spans(settings, tmp_path, monkeypatch):
    settings.DBOS = {"CONTEXT": ["dbos_django.observability.otel.Tracing"], "LEASE_SECONDS": 1}
    path = tmp_path / "spans"
    with path.open("a") as out:
        exporter = ConsoleSpanExporter(out=out, formatter=lambda span: span.to_json(None) + "\n")
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        # The global provider can be set only once in a process.
        monkeypatch.setattr(otel, "_tracer", provider.get_tracer("dbos_django"))
        yield Spans(path, provider.get_tracer("test"))


@dbos.step(name="fetch")
async def fetch():
    with otel._tracer.start_as_current_span("http"):
        return baggage.get_baggage("tenant")


@dbos.workflow(name="traced.pack", queue=packing)
async def pack():
    return await asyncio.gather(fetch(), note("packed"))


@dbos.workflow(name="traced.order")
def order():
    book("booked")
    tenant = fetch()
    dbos.recv()
    gate("traced")
    return [tenant, *pack.start().result()]


def test_one_trace_spans_the_view_a_wait_a_crash_and_a_child(spans, start_worker):
    first = start_worker()
    token = context.attach(baggage.set_baggage("tenant", "acme"))
    with spans.span("view"):
        handle = order.using(id="o").start()
    context.detach(token)
    wait_for_status(handle, "SUSPENDED")
    dbos.send(handle.id, None)
    wait_at_gate("traced")
    first.kill()
    open_gate("traced")
    start_worker()
    assert result(handle) == ["acme", "acme", None]

    assert len(spans.traces()) == 1
    assert sorted(
        edge for edge in spans.edges() if edge != ("view", "traced.order") and edge[0]
    ) == [
        ("fetch", "http"),
        ("fetch", "http"),
        ("traced.order", "book"),
        ("traced.order", "fetch"),
        ("traced.order", "gate"),
        ("traced.order", "traced.pack"),
        ("traced.pack", "fetch"),
        ("traced.pack", "note"),
    ]
    parked, recovered, *_ = executions = spans.named("traced.order")
    assert parked["attributes"]["dbos.workflow.id"] == "o"
    assert "message" in parked["attributes"]["dbos.suspended"]
    assert recovered["attributes"]["dbos.crashes"] == 1
    assert {span["status"]["status_code"] for span in executions} == {"UNSET"}
    assert spans.named("traced.pack")[0]["attributes"]["dbos.queue"] == packing.name


@dbos.step(name="flaky", retries=1, retry_delay=60)
def flaky():
    raise ConnectionError("no answer")


@dbos.workflow(name="traced.failing")
def failing():
    dbos.compensate(book, "undone")
    flaky()


@pytest.mark.django_db
def test_attempts_failures_and_the_undo_share_a_trace_that_no_view_began(spans):
    failing.start()
    testing.advance(120)
    assert len(spans.traces()) == 1
    attempts = spans.named("flaky")
    assert [span["attributes"]["dbos.step.attempt"] for span in attempts] == [1, 2]
    for span in (*attempts, spans.named("traced.failing")[-1]):
        assert span["status"]["status_code"] == "ERROR"
        assert span["events"][0]["attributes"]["exception.message"] == "no answer"
    assert {("start workflow", "dbos.undo"), ("dbos.undo", "book")} <= set(spans.edges())


@dbos.workflow(name="traced.tick")
def tick(when):
    pass


@dbos.step(name="trigger")
def trigger():
    dbos.schedules.trigger("traced")


@dbos.workflow(name="traced.triggering")
def triggering():
    trigger()


@pytest.mark.django_db
def test_a_tick_is_no_part_of_the_trace_that_made_its_schedule(spans):
    minute = (testing.now().minute + 30) % 60  # So that no tick is near either end of the time.
    with spans.span("view"):
        dbos.schedules.create("traced", tick, f"{minute} * * * *")
    testing.advance(7200)
    ticks = spans.named("traced.tick")
    assert len({span["context"]["trace_id"] for span in ticks + spans.named("view")}) == 3
    testing.run(triggering)
    assert len(spans.named("trigger")) == 1
    assert ("trigger", "traced.tick") in spans.edges()


@pytest.mark.django_db
def test_with_no_sdk_nothing_is_stored(spans, monkeypatch):
    monkeypatch.setattr(otel, "_tracer", trace.NoOpTracer())
    assert row(add.start(1)).context is None


@pytest.mark.usefixtures("schema")
def test_a_stock_clients_trace_goes_on(spans, worker):
    client = DBOSClient(system_database_url=database_url(), serializer=DBOSPortableJSONSerializer())
    with spans.span("service"):
        options = {"workflow_name": "interop.add", "queue_name": "default"}
        handle = client.enqueue(options | {"otel_context": context.get_current()}, 1)
    client.destroy()
    result(dbos.handle(handle.workflow_id))
    assert {("service", "interop.add"), ("interop.add", "note")} <= set(spans.edges())
