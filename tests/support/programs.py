"""Finding the programs that some tests need and pip cannot install.

A test is skipped when its program is missing, so that the suite passes with Python alone. CI sets
DBOS_REQUIRE_PROGRAMS, which makes that a failure: there, no test may go missing unnoticed.
"""

import os
import shutil

import pytest


def find(name):
    """Returns the path of a program on the PATH, or None."""
    path = os.get_exec_path()
    if "/usr/bin" in path:
        path.append("/usr/sbin")  # Debian keeps pgbouncer there, off an ordinary user's PATH.
    return shutil.which(name, path=os.pathsep.join(path))


def need(name):
    """Returns the path of a program on the PATH, or skips the test."""
    return find(name) or missing(f"`{name}` on the PATH")


def missing(what):
    """Skips the test because this machine lacks something, or fails it under CI."""
    __tracebackhide__ = True
    reason = f"This test needs {what}."
    if os.environ.get("DBOS_REQUIRE_PROGRAMS"):
        pytest.fail(f"{reason} DBOS_REQUIRE_PROGRAMS is set, so it is not skipped.", pytrace=False)
    pytest.skip(reason)
