"""What the Workers pages say about a worker's load."""

import pytest
from django.urls import reverse

from tests.support.admin import text
from tests.support.commands import add_worker

pytestmark = pytest.mark.django_db


def test_the_pages_show_what_each_worker_uses(admin_client):
    add_worker("new", running=83, processes=2, threads=1, memory=1200 * 2**20, connections=9)
    add_worker("old", running=1, stalled_ms=45_000)

    def page(name, *args):
        return text(admin_client.get(reverse(f"admin:dbos_django_worker_{name}", args=args)))

    listed, new, old = page("changelist"), page("change", "new"), page("change", "old")
    for words in (
        "83 workflows",
        "1,200 MB, 9 connections",
        "2 processes, 1 thread",
        "Not reported",
    ):
        assert words in listed
    assert "Processes 2, and their supervisor Threads 1 Memory 1,200 MB Connections 9" in new
    assert "Uses Not reported" in old
    assert "It has been unable to make progress for 45 s." in old
