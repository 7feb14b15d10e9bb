"""The admin's pages for a redacted workflow."""

import pytest

import dbos_django as dbos
from tests.support.admin import ask, url
from tests.support.redaction import SECRET, child, redact, run_chatty

pytestmark = pytest.mark.django_db


def test_it_shows_the_record_and_offers_no_way_to_run_it_again(admin_client):
    run_chatty("fine"), run_chatty("failed", fails=True)
    dbos.cancel(child.using(id="cancelled").start(SECRET))
    ids = ["fine", "failed", "cancelled"]
    redact(*ids)
    for id in ids:
        page = admin_client.get(url(id)).text
        assert "<dt>Redacted</dt>" in page
        assert "(redacted)" in page
        assert "(redacted)" in admin_client.get(url(id, "payload")).text
        assert SECRET not in page
        for view in ("fork", "rewind", "retry", "resume", "download"):
            assert url(id, view) not in page
        assert admin_client.get(url(id, "download")).status_code == 404
    assert "redaction.refuse" in admin_client.get(url("failed")).text
    for action in ("fork", "rewind", "retry", "resume"):
        assert "has been redacted cannot run again" in ask(admin_client, action, ids).text
