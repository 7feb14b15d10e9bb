"""Test helpers. They run the real engine in the calling thread, with no worker and no sleeping.

They work inside a ``TestCase`` or pytest-django's ``db`` fixture, and also without a transaction.
"""

from .assertions import assert_crash_safe, assert_replays
from .driving import advance, drain, now, run
from .mocks import mock_step

__all__ = ["advance", "assert_crash_safe", "assert_replays", "drain", "mock_step", "now", "run"]
