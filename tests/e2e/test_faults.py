"""The fault suite's short form. It has its own Postgres, and so its own process."""

import gc
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from dbos_django.db.functions import FUNCTIONS
from dbos_django.db.statements import Statement
from dbos_django.features.start import inserts, local_start
from tests.faults.aims import AIMED_AT
from tests.support.programs import find, need


def run_suite(*args):
    command = [sys.executable, "-m", "tests.faults", *args]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as suite:
        try:
            output, _ = suite.communicate(timeout=420)
        finally:
            suite.terminate()  # Unlike a kill, this lets it stop its workers and its server.
    print(output)
    return suite.returncode, output


def is_caught(violation, safeguard, *args):
    """Whether the audit finds this violation in a run without the safeguard.

    A fault does harm only if it meets the right moment, which on a busy machine it may miss. One
    run that is caught shows that the audit works, so a run that is not gets two more tries.
    """
    for seed in (1, 2, 3):
        code, output = run_suite(f"--without={safeguard}", f"--seed={seed}", *args)
        if code:
            assert code == 1
            shutil.rmtree(re.search(r"the database are in (.*/faults-\w+)", output)[1])
            if re.search(violation, output[output.index("VIOLATION: ") :]):
                return True
    return False


def test_every_guarantee_holds_under_every_fault():
    code, output = run_suite("--workflows=1500", "--seed=1")
    assert code == 0
    assert output.endswith("No violations.\n")
    if not find("pgbouncer"):
        assert "Faults (24)" in output
        assert "restart_behind_pgbouncer is left out" in output
        need("pgbouncer")  # All else has passed. This reports what was left out.
    assert "Faults (25)" in output


def test_the_suite_fails_without_the_fence():
    """The run ends at this violation, so faults to spare cost nothing."""
    assert is_caught("two owners", "fence", "--only=freeze", "--faults=13")


def test_the_suite_fails_without_outage_handling():
    found = "a failure that the workflow did not cause.*OperationalError"
    assert is_caught(found, "outage-handling", "--only=fill_disk", "--faults=8", "--workflows=600")


def test_the_suite_fails_without_code_error_handling():
    found = "that the workflow did not cause.*(KeyError|AttributeError)"
    assert is_caught(found, "code-error-handling", "--only=bad_deploy", "--workflows=30")


def test_the_suite_fails_without_the_checkpoint_proof():
    found = "a credit has no debit"
    assert is_caught(found, "checkpoint-proof", "--only=fail_over", "--faults=3", "--workflows=90")


def test_every_statement_whose_answer_is_lost_exists():
    import_module("dbos_django.worker.supervisor")
    inserts._start_child(())  # These are made on demand.
    local_start._start_claimed(())
    gc.unfreeze()  # Frozen objects are not listed.
    names = {found.name for found in gc.get_objects() if type(found) is Statement}
    gc.freeze()
    names |= {function.name for function in FUNCTIONS}
    assert AIMED_AT
    assert [aim for aim in AIMED_AT if not any(name.startswith(aim) for name in names)] == []


def test_unruly_steps_harm_no_healthy_workflow():
    """With no other fault to explain a repeated step, the audit is at its strictest."""
    only = "--only=hang,crash,stall,leak,fork,dirty_sessions"
    code, output = run_suite(only, "--workflows=300")
    assert code == 0
    assert output.endswith("No violations.\n")


@pytest.mark.parametrize(
    ("safeguard", "args", "violation"),
    [
        ("late-check", "--only=hang", "a late (result was recorded|transaction committed)"),
        ("undo-wait", "--only=hang", "an undo overtook an attempt"),
        ("session-reset", "--only=dirty_sessions --faults=8", "session state|ProgrammingError"),
        ("solo-processes", "--only=crash --faults=3", "repeated more than twice"),
        ("replacement", "--only=leak --patience=4", "stuck for 4 s.*leaker"),
    ],
)
def test_the_suite_fails_without_a_safeguard_against_unruly_steps(safeguard, args, violation):
    assert is_caught(f"(?s){violation}", safeguard, *args.split(), "--workflows=30")
