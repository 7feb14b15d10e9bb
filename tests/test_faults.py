"""The fault suite's short form. It has its own Postgres, and so its own process."""

import re
import shutil
import subprocess
import sys
from pathlib import Path


def run_suite(*args):
    command = [sys.executable, "-m", "tests.faults", *args]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parent.parent, **pipes) as suite:
        try:
            output, _ = suite.communicate(timeout=240)
        finally:
            suite.terminate()  # Unlike a kill, this lets it stop its workers and its server.
    print(output)
    return suite.returncode, output


def test_every_guarantee_holds_under_every_fault():
    code, output = run_suite("--workflows=1500", "--faults=13", "--seed=1")
    assert code == 0
    assert "Faults (13)" in output
    assert output.endswith("No violations.\n")


def test_the_suite_fails_without_the_fence():
    code, output = run_suite("--workflows=1500", "--faults=13", "--without-fence")
    assert code == 1
    assert "VIOLATION: two owners" in output
    shutil.rmtree(re.search(r"the database are in (.*/faults-\w+)", output)[1])
