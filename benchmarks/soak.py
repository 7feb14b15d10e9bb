"""Ten minutes of all the work that one worker can take, while retention deletes behind it."""

import os
import time
from collections import deque

from .contenders import OURS, RETENTION
from .contenders.base import expect
from .contenders.ours import Ours
from .measures import numbers
from .rows import Figures, Group, Row, Trial, at_least, at_most

_MINUTES = range(1, 11)
_BATCH, _BATCHES_AHEAD = 1_000, 5


def sustain(ours: Ours, size: int) -> Figures:
    """For ``size`` seconds, a tenth of which is called a minute."""
    minute = size / len(_MINUTES)
    # Every result is checked, so it must outlast its batch's wait.
    os.environ[RETENTION] = str(max(minute / 2, 5))
    figures: Figures = {}
    wanted = [number + 3 for number in range(_BATCH)]
    with ours.workers():
        ours.warm_up()
        ahead = deque(
            ours.start_many("three_steps", numbers(_BATCH)) for _ in range(_BATCHES_AHEAD)
        )
        for number in _MINUTES:
            done, began = 0, time.perf_counter()
            while (seconds := time.perf_counter() - began) < minute:
                batch = ahead.popleft()
                ours.finish(batch[-1])
                expect("results", ours.results(batch), wanted)
                ahead.append(ours.start_many("three_steps", numbers(_BATCH)))
                done += _BATCH
            figures[f"minute {number} rate"] = done / seconds
            figures[f"minute {number} count"] = ours.count("SUCCESS")
    return figures


_TRIAL = Trial(OURS, sustain, 600, once=True)
_FIRST = _TRIAL["minute 1 rate"]

GROUP = Group(
    "soak",
    ("Case / baseline", "Case", "Baseline"),
    (
        *(
            Row("soak", f"Minute {n} / 1", at_least(0.8), _TRIAL[f"minute {n} rate"], _FIRST)
            for n in _MINUTES[1:]
        ),
        # Without retention, or with one that falls behind, this is about 5.
        Row(
            "soak",
            "Ended workflows still stored after minute 10 / 2",
            at_most(1.5),
            _TRIAL["minute 10 count"],
            _TRIAL["minute 2 count"],
        ),
    ),
)
