"""The fault suite's short form. It has its own Postgres, and so its own process."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.programs import find, need


def run_suite(*args):
    command = [sys.executable, "-m", "tests.faults", *args]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as suite:
        try:
            output, _ = suite.communicate(timeout=300)
        finally:
            suite.terminate()  # Unlike a kill, this lets it stop its workers and its server.
    print(output)
    return suite.returncode, output


def violations_without(safeguard, *args):
    """Such a run ends at its first violation, so faults to spare cost nothing."""
    code, output = run_suite(f"--without={safeguard}", *args)
    assert code == 1
    shutil.rmtree(re.search(r"the database are in (.*/faults-\w+)", output)[1])
    return "\n".join(re.findall("^VIOLATION: (.*)", output, re.MULTILINE))


def test_every_guarantee_holds_under_every_fault():
    code, output = run_suite("--workflows=1500", "--seed=1")
    assert code == 0
    assert output.endswith("No violations.\n")
    if not find("pgbouncer"):
        assert "Faults (18)" in output
        assert "restart_behind_pgbouncer is left out" in output
        need("pgbouncer")  # All else has passed. This reports what was left out.
    assert "Faults (19)" in output


def test_the_suite_fails_without_the_fence():
    assert "two owners" in violations_without("fence", "--only=freeze", "--faults=13")


def test_the_suite_fails_without_outage_handling():
    found = violations_without(
        "outage-handling", "--only=fill_disk", "--faults=8", "--workflows=600"
    )
    assert re.search("a failure that the workflow did not cause.*OperationalError", found)


def test_the_suite_fails_without_code_error_handling():
    found = violations_without("code-error-handling", "--only=bad_deploy", "--workflows=30")
    assert re.search("that the workflow did not cause.*(KeyError|AttributeError)", found)


def test_the_suite_fails_without_the_checkpoint_proof():
    found = violations_without(
        "checkpoint-proof", "--only=fail_over", "--faults=3", "--workflows=90"
    )
    assert "a credit has no debit" in found
