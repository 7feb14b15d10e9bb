"""When an executor whose steps wait asks for another process. The clock is simulated."""

from types import SimpleNamespace

import pytest

from dbos_django.worker import governor


class Clock:
    """Stands in for ``time``, in a process that uses a fixed share of a core."""

    def __init__(self, share):
        self.now, self.share = 1000.0, share

    def monotonic(self):
        return self.now

    def process_time(self):
        return self.now * self.share

    def sleep(self, seconds):
        self.now += seconds


class FullPool:
    size = load = 1
    system_limit = None

    def resize(self, size):
        self.size = self.load = size


@pytest.mark.parametrize(
    ("share", "cap", "threads", "asks"),
    [
        (0.5, None, governor.MAX_THREADS, True),
        (0.1, None, governor.MAX_THREADS, False),
        (0.5, 700, 700, False),
    ],
)
def test_a_loaded_process_that_runs_out_of_threads_asks_for_another(
    monkeypatch, share, cap, threads, asks
):
    monkeypatch.setattr(governor, "time", Clock(share))
    monkeypatch.setattr(governor.Governor, "_machine_has_room", lambda self: True)
    pool = FullPool()
    subject = governor.Governor(pool, SimpleNamespace(waiting=0, is_slow=False), None)
    subject.cap = cap
    for _ in range(200):
        subject.job_finished(0)
        subject.sample()
    assert (pool.size, subject.needs_another_process) == (threads, asks)
