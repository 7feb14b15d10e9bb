"""Opens Chromium on a site that a test serves."""

from contextlib import contextmanager

from django.db import connections
from playwright.sync_api import expect, sync_playwright

from tests.support.common import PATIENCE
from tests.support.programs import need

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@contextmanager
def browsing(base, client, monkeypatch):
    """Yields a page with the client's session. A script error or a blocked resource fails it."""
    # Playwright keeps an event loop in this thread, which Django takes for async code.
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    chromium, problems = need("chromium"), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        context = browser.new_context(base_url=base, viewport={"width": 1400, "height": 900})
        cookies = client.cookies.values()
        context.add_cookies([{"name": c.key, "value": c.value, "url": base} for c in cookies])
        expect.set_options(timeout=PATIENCE * 1000)
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda said: "Security Policy" in said.text and problems.append(said))
        yield page
        browser.close()
        connections.close_all()
    assert not problems
