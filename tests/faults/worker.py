"""``runworkflows`` for the fault suite, which can take a safeguard out of its own process."""

import gc
import math
import os
import re
import sys
from importlib import import_module
from unittest import mock

import django
from django.core.management import execute_from_command_line

from dbos_django import failures
from dbos_django.db import ownership
from dbos_django.db.statements import Statement
from dbos_django.engine.attempts import Attempt


def _rewrite_statements(pattern, replacement):
    statements = [
        found
        for found in gc.get_objects()
        if type(found) is Statement and re.search(pattern, found.text)
    ]
    assert statements, f"No statement matches {pattern}."
    for statement in statements:
        statement.__init__(statement.name, re.sub(pattern, replacement, statement.text))


def _pattern(sql, **placeholders):
    """A regular expression for a piece of SQL, given one for each placeholder in it."""
    return re.sub(
        "|".join(placeholders),
        lambda found: placeholders[found[0]],
        re.escape(" ".join(sql.split())),
    )


def remove_fence():
    """Leaves each fenced statement finding its row by the workflow's id alone."""
    check = _pattern(ownership.owned_by("ID", "OWNER"), ID=r"(\S+)", OWNER=r"\S+")
    _rewrite_statements(check, r"w.workflow_uuid = \1")


def remove_proof():
    """A fenced write no longer checks that the execution's latest checkpoint exists."""
    check = ownership.checkpoints_exist("ID", "AFTER")
    _rewrite_statements(_pattern(check, ID=r"\S+", AFTER=".+?"), "true")


def _never(function):
    """Replaces the function's code, so that modules which have imported it get the change too."""
    function.__code__ = (lambda *args, **kwargs: False).__code__


def remove_late_check():
    """An attempt that returns after its timeout counts as one that was in time."""
    keep = Attempt._keep

    def keep_anyway(self, result):
        if self.timed_out:
            self.is_aborted = self.timed_out = False
        keep(self, result)

    Attempt._keep = keep_anyway


def _replace(path, value):
    """This fails if there is no such attribute, so that a new name cannot go unnoticed."""
    mock.patch(f"dbos_django.{path}", value).start()


REMOVALS = {
    "fence": remove_fence,
    "checkpoint-proof": remove_proof,
    "outage-handling": lambda: _never(failures.is_outage),
    "code-error-handling": lambda: _never(failures.is_code_error),
    "late-check": remove_late_check,
    "undo-wait": lambda: _replace("engine.abandoned.holds_back", lambda db, undo_id: False),
    "session-reset": lambda: _replace("db.step_sessions.StepSession.reset", lambda self: True),
    "solo-processes": lambda: _replace("worker.crash_limit._SOLO_AFTER", math.inf),
    "replacement": lambda: _replace(
        "worker.supervisor.Supervisor._reason_to_replace", lambda self, child: None
    ),
}

if __name__ == "__main__":
    django.setup()
    if "FAULTS_RELEASE" in os.environ:
        import_module("tests.faults.calls")
        import_module("tests.faults.releases")
        import_module("tests.faults.unruly")
    import_module("dbos_django.worker.supervisor")  # Its statements must exist to be rewritten.
    if without := os.environ["FAULTS_WITHOUT"]:
        REMOVALS[without]()
    execute_from_command_line(["manage.py", "runworkflows", *sys.argv[1:]])
