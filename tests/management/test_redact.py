"""``workflows redact``, and what the other subcommands make of a redacted workflow."""

import pytest

import dbos_django as dbos
from tests.app.models import Account
from tests.support.commands import run
from tests.support.redaction import SECRET, child, run_chatty

pytestmark = pytest.mark.django_db


def test_it_asks_first_and_fails_while_payloads_remain():
    customer = Account.objects.create()
    line = f"redact --about {Account._meta.label}:{customer.pk}"
    run_chatty("done", subject=customer)
    child.using(id="later", delay=3600, subject=customer).start(SECRET)
    dbos.schedules.create("digest", child.using(subject=customer), "0 0 * * *")
    assert "Add --yes" in run(line).error
    assert "Selected 6 workflows" in run(f"{line} --dry-run").out
    assert SECRET in run("show done").out

    ran = run(f"{line} --yes --json")
    assert ran.data == {"redacted": 5, "skipped": ["later"], "schedules": ["digest"]}
    assert ran.code == 1
    dbos.cancel("later")
    dbos.schedules.delete("digest")
    assert run(f"{line} --yes") == (0, "Redacted 6 workflows.\n", "")


def test_the_other_subcommands_say_that_it_is_redacted():
    run_chatty("failed", fails=True)
    assert run("redact failed").code == 0
    shown, data = run("show failed").out, run("show failed --json").data
    assert "Redacted" in shown
    assert "raised ValueError: (redacted)" in shown
    assert SECRET not in shown + str(data)
    assert data["input"] == {"__dbos__": "redacted"}
    for line in ("export failed", "fork failed", "rewind failed --yes", "retry failed"):
        assert "has been redacted" in run(line).error, line
    assert run("check").code == 0
