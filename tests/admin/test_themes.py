"""The console under django-unfold and django-jazzmin, in Chromium."""

import subprocess
import sys
from contextlib import ExitStack

import pytest
from django.db import connection
from playwright.sync_api import expect

from dbos_django.models import WorkflowStatus
from tests.support.admin import LIST, ran, sale, url, waiter
from tests.support.browser import browsing

CONSOLE = "/admin/dbos_django/"


@pytest.fixture(params=["unfold", "jazzmin"])
def themed_page(request, transactional_db, admin_client, monkeypatch):
    ran(sale, "failed"), ran(waiter, "waiting")
    command = ["-m", "tests.support.themed_site", request.param, connection.settings_dict["NAME"]]
    with ExitStack() as stack:
        server = stack.enter_context(
            subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True)
        )
        stack.callback(server.kill)
        base = f"http://127.0.0.1:{int(server.stdout.readline())}"
        page = stack.enter_context(browsing(base, admin_client, monkeypatch))
        assert f"/static/{request.param}/" in page.goto(CONSOLE).text()
        yield page


def test_the_pages_have_their_colours_filters_and_actions(themed_page):
    page, console = themed_page, themed_page.locator("#dbos-console")
    console.get_by_role("link", name="Overview").click()
    expect(page.locator("#dbos-failures")).to_contain_text("Refused")
    console.get_by_role("link", name="Workflows", exact=True).click()
    page.locator("#changelist-filter").get_by_role("link", name="Failed", exact=True).click()
    expect(page.locator("#result_list tbody tr")).to_have_count(1)
    expect(page.locator(".dbos-badge")).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.wait_for_load_state()
    page.locator("#action-toggle").check()
    page.locator("select[name=action]").select_option("retry")
    console.get_by_role("button", name="Run").click()
    console.get_by_role("button", name="Yes").click()
    page.wait_for_url(f"**{LIST}?status=ERROR")
    assert WorkflowStatus.objects.get(pk="failed").status == "ENQUEUED"
    for address in [
        *(url("waiting", view) for view in ("change", "payload", "cancel", "history")),
        *(url(None, view, name="console.greet") for view in ("functions", "function", "start")),
        *(f"{CONSOLE}{model}/" for model in ("queuestate", "schedule", "worker")),
        f"{CONSOLE}queuestate/default/change/",
    ]:
        assert page.request.get(address).ok, address
