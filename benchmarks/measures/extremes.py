"""A very large start, a long history and an old snapshot, each beside its own baseline."""

import os
import resource
import sys
import time
from statistics import median

import psutil
import psycopg

import dbos_django as dbos

from ..contenders import DATABASE
from ..contenders.base import expect
from ..contenders.ours import Ours
from ..rows import Figures

_MESSAGES = 15


def start_from_generator(ours: Ours, size: int) -> Figures:
    """How far the process's peak memory rises, and what the handles take that it gets back."""
    ours.start("one_step", 0)
    before = psutil.Process().memory_info().rss
    handles = ours.workflows["one_step"].start_many((number,) for number in range(size))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    expect("waiting workflows", ours.count("ENQUEUED"), size + 1)
    # Python's allocator hands out multiples of 16 bytes.
    each = sum(-(-sys.getsizeof(part) // 16) * 16 for part in (handles[0], handles[0].id))
    of_handles = sys.getsizeof(handles) + each * len(handles)
    return {"megabytes": (peak - before) / 1e6, "handles megabytes": of_handles / 1e6}


def message_after_steps(ours: Ours, size: int) -> Figures:
    """From ``send`` until the event that answers it has been read, with the two taking turns."""
    status = "SELECT status FROM dbos_workflow_status WHERE workflow_uuid = %s"
    times: dict[int, list[float]] = {0: [], size: []}
    with ours.workers():
        ours.warm_up()
        ids = {count: ours.start("answer_after_steps", count, _MESSAGES) for count in times}
        for number in range(_MESSAGES):
            for count, id in ids.items():
                ours.wait_until(lambda: ours.value(status, id) == "SUSPENDED")  # noqa: B023
                time.sleep(0.1)  # So that the worker is idle for both.
                began = time.perf_counter()
                dbos.send(id, f"answer {number}")
                total = dbos.get_event(id, f"answer {number}", timeout=60)
                times[count].append((time.perf_counter() - began) * 1000)
                expect("the replayed total", total, count * (count + 1) // 2)
    return {"milliseconds": median(times[size]), "first milliseconds": median(times[0])}


def drain_beside_old_snapshot(ours: Ours, size: int) -> Figures:
    """The rate of a tenth of ``size`` after ``size``, and of as many once the worker is warm."""
    window = max(size // 10, 2)
    ids = ours.start_many("one_step", [(number,) for number in range(size + window)])
    with psycopg.connect(os.environ[DATABASE]) as report:
        report.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        report.execute("SELECT FROM dbos_workflow_status LIMIT 1")
        with ours.workers():
            # ``is_idle`` would itself read what the snapshot keeps, ten times a second.
            ours.finish(ids[-1])
            ours.wait_until(ours.is_idle)
    expect("workflows that succeeded", ours.count("SUCCESS"), len(ids))
    first, last = ids[window : 2 * window], ids[size:]
    return {"rate": window / ours.seconds(last), "first rate": window / ours.seconds(first)}
