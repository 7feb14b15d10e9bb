"""Tells assignees by mail.

Each mail is a job of its own, so a bad address or a hanging server affects neither the assigning
workflow nor the other mails. Each attempt first checks that the mail is still wanted.
"""

import logging

from django.conf import settings
from django.core.mail import send_mail
from django.template.loader import render_to_string
from django.utils import timezone, translation

from ..features.steps import step
from ..features.workflows import workflow
from ..formatting import optional_local_time
from . import links, people, titles
from .models import Assignment
from .rows import MAIL_WORKFLOW

logger = logging.getLogger("dbos_django")


@workflow(name=MAIL_WORKFLOW)
def mail_assignees(id: str, kind: str, keys: list[str]) -> None:
    """``rows.start_mail`` starts this. ``kind`` is "assigned" or "reminder"."""
    if users := find_recipients(id, keys):
        send.start_many([(id, kind, user) for user in users])


def _address(user: object) -> str:
    return getattr(user, user.get_email_field_name(), "") or ""  # type: ignore[attr-defined]


@step(name="dbos.inbox.find_recipients", retries=8, retry_delay=30)
def find_recipients(id: str, keys: list[str]) -> list[str]:
    if not Assignment.objects.open().filter(pk=id).exists():
        return []
    if not (users := list(people.members(keys))):
        logger.warning("The assignment %s is for %s, with no active user.", id, ", ".join(keys))
    return [people.user_key(user) for user in users if _address(user)]


@step(name="dbos.inbox.send_mail", retries=8, retry_delay=30, timeout=60)
def send(id: str, kind: str, user_key: str) -> None:
    user = people.active_user(user_key)
    assignment = Assignment.objects.open().assigned_to(people.keys_of(user)).filter(pk=id).first()
    if assignment is None or not _address(user):
        return
    # The job has the workflow's language and time zone, which are those of whoever started it.
    with translation.override(settings.LANGUAGE_CODE), timezone.override(None):
        subject, body = _render(assignment, user, is_reminder=kind == "reminder")
    send_mail(subject, body, None, [_address(user)])


def _render(assignment: Assignment, user: object, *, is_reminder: bool) -> tuple[str, str]:
    context = {
        "assignment": assignment,
        "user": user,
        "is_reminder": is_reminder,
        "due": optional_local_time(assignment.due_at),
        "url": links.url_for(assignment, user),
    }
    subject = titles.one_line(render_to_string("dbos_inbox/mail/subject.txt", context))
    body = render_to_string("dbos_inbox/mail/body.txt", context)
    return subject, body.strip() + "\n"
