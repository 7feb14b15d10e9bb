"""What a worker's executors count and trace outlives them."""

import os
import signal
import threading

import psutil
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from prometheus_client import CollectorRegistry, Counter, Gauge, Summary, generate_latest

import dbos_django as dbos
from dbos_django.observability.merging import Differ, Totals
from tests.observability.test_prometheus import parse, scrape
from tests.support.common import is_alive, result, wait_until

own = {}
SUCCEEDED = ("dbos_workflow_events_total", "succeeded", "metrics.sell")


def define_metrics():
    own["sold"], own["stock"] = Counter("sold", "Sold."), Gauge("stock", "Left.")
    own["sold"].inc(100)


@dbos.step(name="metrics.count_sale")
def count_sale():
    own["sold"].inc()
    own["stock"].set(7)
    return os.getpid()


@dbos.workflow(name="metrics.sell")
def sell():
    return count_sale()


def test_counts_outlive_the_executors_that_made_them(start_worker):
    worker = start_worker("--metrics", "0", "--processes", "1", prepare=define_metrics)

    def wait_for_sales(count):
        def has_them():
            found = scrape(worker)
            assert count - 1 <= found["sold_total",] - 100 <= count
            return (found["sold_total",], found[SUCCEEDED]) == (100 + count, count)

        wait_until(has_them)

    for sales, number in enumerate([signal.SIGKILL, signal.SIGTERM, signal.SIGKILL], 1):
        executor = psutil.Process(result(sell.start()))
        sockets = getattr(executor, "net_connections", None) or executor.connections  # psutil 5
        assert psutil.CONN_LISTEN not in [each.status for each in sockets()]
        if number == signal.SIGKILL:  # One that is asked to stop reports as it exits.
            wait_for_sales(sales)
        executor.send_signal(number)
        wait_until(lambda: not is_alive(executor))  # noqa: B023
        wait_for_sales(sales)
    result(sell.start())
    wait_until(lambda: [n for key, n in scrape(worker).items() if key[0] == "stock"] == [7])
    assert scrape(worker, "?name[]=sold_total").keys() == {("sold_total",)}


def test_executors_are_replaced_while_scrapes_never_pause(start_worker):
    worker = start_worker("--metrics", "0", "--processes", "1", prepare=define_metrics)
    done, answers = threading.Event(), []

    def keep_scraping():
        while not done.is_set():
            answers.append(scrape(worker)["dbos_database_up",])

    scrapers = [threading.Thread(target=keep_scraping) for _ in range(2)]
    for scraper in scrapers:
        scraper.start()
    try:
        for _ in range(3):
            executor = psutil.Process(result(sell.start()))
            executor.kill()
            wait_until(lambda: not is_alive(executor))  # noqa: B023
    finally:
        done.set()
        for scraper in scrapers:
            scraper.join()
    assert set(answers) == {1}


def test_a_reset_is_no_loss_and_a_negative_observation_is_no_reset():
    registry, differ, totals = CollectorRegistry(), Differ(), Totals()
    sold, change = Counter("sold", "", registry=registry), Summary("change", "", registry=registry)
    for amount, observed in [(5, 10), (2, -3)]:
        sold.reset()
        sold.inc(amount)
        change.observe(observed)
        totals.add(differ.report(registry.collect()))
    found = parse(generate_latest(totals))
    assert (found["sold_total",], found["change_sum",], found["change_count",]) == (7, 7, 2)


@dbos.workflow(name="metrics.traced")
def traced():
    pass


def test_an_executor_exports_its_batch_of_spans_as_it_exits(start_worker, settings, tmp_path):
    def export_in_batches():
        exporter = ConsoleSpanExporter(out=(tmp_path / "spans").open("a"))
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
        trace.set_tracer_provider(provider)

    settings.DBOS = {"CONTEXT": ["dbos_django.observability.otel.Tracing"]}
    worker = start_worker(prepare=export_in_batches)
    with TracerProvider().get_tracer("test").start_as_current_span("view"):
        result(traced.start())
    assert worker.stop() == 0
    assert (tmp_path / "spans").read_text().count('"name": "metrics.traced"') == 1
