"""An approval in Chromium, against a real worker and a strict content security policy."""

from django.db import transaction
from playwright.sync_api import expect

from dbos_django import Status, inbox
from dbos_django.models import StepAttempt, WorkflowStatus
from tests.admin.test_browser import chromium, page  # noqa: F401
from tests.support.common import result, wait_for_status, wait_until
from tests.support.inbox import escalating, titles


def signed_in(page, client, settings, user):
    client.cookies.clear()
    client.force_login(user)
    context = page.context.browser.new_context(base_url=page.url)
    session = client.cookies[settings.SESSION_COOKIE_NAME]
    context.add_cookies([{"name": session.key, "value": session.value, "url": page.url}])
    return context.new_page()


def send(tab, verdict):
    tab.get_by_label(verdict, exact=True).check()
    tab.get_by_role("button", name="Send answer").click()


def let_the_day_pass(handle):
    """A real worker's clock cannot be moved, so this moves the wait's times instead."""
    wait_for_status(handle, Status.SUSPENDED)
    with transaction.atomic():
        WorkflowStatus.objects.filter(pk=handle.id).update(delay_until_epoch_ms=1)
        StepAttempt.objects.filter(workflow_uuid=handle.id).update(due_at_epoch_ms=1)
        inbox.Assignment.objects.filter(workflow_uuid=handle.id).update(due_at=1)


def test_two_competing_users_and_an_escalation(page, client, settings, ann, bob, eve):
    page.goto("/")
    anns, bobs, eves = (signed_in(page, client, settings, user) for user in (ann, bob, eve))
    handle = escalating.start(eve)
    wait_until(lambda: titles(ann))

    anns.goto("/admin/")
    anns.get_by_role("link", name="Waiting for me (1)").click()
    bobs.goto("/tasks/")
    for tab in (anns, bobs):
        tab.get_by_role("link", name="Refund 7").click()
    send(bobs, "Yes")
    expect(bobs.get_by_role("status")).to_contain_text("Thank you")
    send(anns, "No")
    expect(anns.locator(".dbos-inbox-note")).to_contain_text("bob has already answered this.")
    assert result(handle) == ("yes", bob)

    handle = escalating.start(eve)
    ignored = wait_until(lambda: inbox.for_user(bob).first())
    bobs.goto(f"/tasks/{ignored.pk}/")
    let_the_day_pass(handle)
    send(bobs, "Yes")
    expect(bobs.get_by_role("alert")).to_contain_text("The time to answer this has run out.")
    wait_until(lambda: titles(eve))
    eves.goto("/admin/dbos_inbox/assignment/")
    eves.get_by_role("link", name="Escalated: refund 7").click()
    send(eves, "No")
    expect(eves.locator(".messagelist")).to_contain_text("Thank you")
    assert result(handle) == ("no", eve)
