"""Helpers for testing workflows.

They run the real engine in the test's own thread, with no worker, and move a clock instead of
sleeping. They work inside a ``TestCase`` or pytest-django's ``db`` fixture, and also without a
transaction.
"""

from asgiref.sync import sync_to_async

from .assertions import assert_crash_safe, assert_replays
from .driving import advance, drain, now, run
from .mocks import mock_step

# These forms are for async tests. They run on the thread that has the test's connection.
aadvance, adrain = sync_to_async(advance), sync_to_async(drain)
anow, arun = sync_to_async(now), sync_to_async(run)
aassert_crash_safe, aassert_replays = (
    sync_to_async(assert_crash_safe),
    sync_to_async(assert_replays),
)

__all__ = [
    "aadvance", "aassert_crash_safe", "aassert_replays", "adrain", "advance", "anow", "arun",
    "assert_crash_safe", "assert_replays", "drain", "mock_step", "now", "run",
]  # fmt: skip
