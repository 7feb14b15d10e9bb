import pytest
from django.utils import timezone

import dbos_django as dbos
from dbos_django import inbox, testing
from dbos_django.inbox import links, mail
from dbos_django.inbox.testing import answer
from tests.inbox.conftest import person
from tests.support.inbox import DAY, YES, review, waiting

pytestmark = pytest.mark.django_db


def sent(outbox):
    found = sorted((message.to[0].partition("@")[0], message.subject) for message in outbox)
    outbox.clear()
    return found


def test_each_active_assignee_gets_one_mail_with_a_link(ann, bob, reviewers, mailoutbox, settings):
    settings.DBOS = {"SITE_URL": "https://shop.example/"}
    person("gone", reviewers, is_active=False)
    reviewers.user_set.create(username="no address")
    waiting(review, [reviewers, ann], "Tom & <b>\r\nBcc: x@example.com")
    id = inbox.for_user(ann).get().pk
    bodies = {message.to[0]: message.body for message in mailoutbox}
    assert f"https://shop.example/admin/dbos_inbox/assignment/{id}/\n" in bodies[ann.email]
    assert f"https://shop.example/tasks/{id}/\n" in bodies[bob.email]
    subject = "Tom & <b> Bcc: x@example.com"
    assert sent(mailoutbox) == [("ann", subject), ("bob", subject)]


def test_reminders_follow_the_assignees_and_stop_with_the_timeout(ann, eve, mailoutbox):
    handle = waiting(review, ann, timeout=3 * DAY, remind_every=DAY)
    assert "The next reminder is at" in handle.why()
    testing.advance(DAY)
    assert sent(mailoutbox) == [("ann", "Reminder: Review it"), ("ann", "Review it")]
    inbox.for_user(ann).get().reassign(eve)
    testing.advance(DAY)
    assert "at the latest" in handle.why()
    testing.advance(9 * DAY)
    assert sent(mailoutbox) == [("eve", "Reminder: Review it"), ("eve", "Review it")]


def test_mail_is_not_in_the_time_zone_of_whoever_started_the_workflow(ann, mailoutbox):
    with timezone.override("Asia/Tokyo"):
        waiting(timeout=DAY)
    assert "(UTC)" in mailoutbox[0].body


def test_mail_can_be_turned_off(ann, mailoutbox):
    waiting(mail=False)
    assert not mailoutbox


def test_a_failing_mail_harms_nothing_and_is_dropped_once_it_is_stale(ann, bob, monkeypatch):
    tries = []

    def send_mail(subject, body, sender, to):
        tries.append(to[0])
        if to == [ann.email]:
            raise ConnectionRefusedError

    monkeypatch.setattr(mail, "send_mail", send_mail)
    handle = waiting()
    testing.advance(31)
    assert tries.count(ann.email) > 1
    assert tries.count(bob.email) == 1
    answer(ann, YES)
    tries.clear()
    testing.advance(DAY)
    assert (handle.result().user, tries) == (ann, [])
    assert not dbos.list_workflows(status="ERROR")


@pytest.mark.parametrize(
    ("hosts", "prefix", "expected"),
    [
        (["localhost", ".shop.example"], "/app/", "https://shop.example/app"),
        (["*"], None, "http://localhost:8000"),
    ],
)
def test_the_address_is_guessed_from_the_settings(settings, hosts, prefix, expected):
    settings.DBOS, settings.ALLOWED_HOSTS, settings.FORCE_SCRIPT_NAME = {}, hosts, prefix
    assert links.site_url() == expected
