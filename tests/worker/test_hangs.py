"""Whatever hangs, the worker goes on, or else says that it cannot."""

import logging
import os
import signal

import pytest

import dbos_django as dbos
from dbos_django import signals
from tests.support import commands, hanging
from tests.support.common import result, wait_until
from tests.support.hanging import held, hold_gil, open_file_gate, trace, traces, wait_for_traces

other_queue = dbos.Queue("hangs-other")


@pytest.fixture
def short_lease(settings):
    settings.DBOS = {"LEASE_SECONDS": 1.5}


@dbos.workflow
def double(number):
    return number * 2


@dbos.step(timeout=0.1)
def never_returns():
    hanging.sleeps()


@dbos.workflow
def hangs():
    with pytest.raises(dbos.StepTimeout):
        never_returns()


def test_more_steps_hang_than_there_are_threads(start_worker):
    start_worker("--concurrency", "2")
    for handle in [hangs.start() for _ in range(5)]:
        result(handle)
    assert result(double.start(1)) == 2


def test_a_receiver_that_hangs_holds_up_neither_work_nor_other_reports(start_worker, tmp_path):
    def receiver(**details):
        trace(tmp_path / "received")
        hanging.sleeps()

    worker = start_worker(prepare=lambda: signals.workflow_succeeded.connect(receiver, weak=False))
    assert [result(double.start(number)) for number in range(3)] == [0, 2, 4]
    wait_for_traces(tmp_path / "received", 3)
    wait_until(lambda: "A signal receiver or a log handler hangs" in worker.log)


class HangingHandler(logging.Handler):
    def emit(self, record):
        hanging.sleeps()


def test_a_log_handler_that_hangs_holds_up_nothing(start_worker):
    def prepare():
        logging.getLogger("dbos_django").addHandler(HangingHandler(logging.WARNING))

    worker = start_worker("--grace", "0", prepare=prepare)
    assert result(double.start(1)) == 2
    os.kill(worker.executors[0].pid, signal.SIGKILL)  # The supervisor logs this.
    result(hangs.start())  # And the executor logs this.
    assert result(double.start(2)) == 4
    assert worker.stop() == 0


@dbos.step
def asks(number):
    return double.start(number).result()


@dbos.workflow
def asking(number):
    return asks(number)


def test_steps_that_wait_for_workflows_leave_threads_for_them(start_worker):
    handles = [asking.start(number) for number in range(40)]
    start_worker("--processes", "1")
    assert [result(handle) for handle in handles] == list(range(0, 80, 2))


def test_a_cap_that_allows_no_progress_is_logged_and_fails_health(start_worker, short_lease):
    asking.start(1)
    worker = start_worker("--concurrency", "1")
    wait_until(lambda: "higher --concurrency" in worker.log)
    wait_until(lambda: "unable to make progress" in commands.run("health").error)


def test_a_queue_whose_steps_hang_does_not_starve_another(start_worker, tmp_path, monkeypatch):
    monkeypatch.setattr("dbos_django.worker.governor.MAX_THREADS", 4)
    for _ in range(8):
        held.start(f"{tmp_path}/gate")
    start_worker("--processes", "1")
    wait_for_traces(tmp_path / "gate", 4)
    assert result(double.using(queue=other_queue).start(2)) == 4


@dbos.step
def keeps_gil(path, seconds):
    trace(path)
    hold_gil(seconds)


@dbos.workflow
def computing(path, seconds):
    keeps_gil(path, seconds)


def test_a_step_that_keeps_the_gil_past_the_lease_runs_once(start_worker, short_lease, tmp_path):
    worker = start_worker()
    result(computing.start(f"{tmp_path}/step", 4))
    assert len(traces(tmp_path / "step")) == 1
    assert "requeued" not in worker.log


def test_work_goes_on_beside_a_step_that_keeps_the_gil(start_worker, short_lease, tmp_path):
    start_worker("--processes", "1")
    computing.start(f"{tmp_path}/step", hanging.FOR_EVER)
    wait_for_traces(tmp_path / "step")
    assert result(double.start(1)) == 2


@dbos.step(timeout=0.1)
def keeps_gil_later(path):
    hanging.file_gate(path)
    hold_gil()


@dbos.workflow
def abandons(path):
    with pytest.raises(dbos.StepTimeout):
        keeps_gil_later(path)


def test_an_abandoned_attempt_cannot_keep_the_gil_for_good(start_worker, short_lease, tmp_path):
    start_worker("--processes", "1")
    neighbour = held.start(f"{tmp_path}/neighbour")
    wait_for_traces(tmp_path / "neighbour")
    result(abandons.start(f"{tmp_path}/step"))
    open_file_gate(tmp_path / "step")
    wait_for_traces(tmp_path / "neighbour", 2)
    open_file_gate(tmp_path / "neighbour")
    assert result(neighbour) == "done"
