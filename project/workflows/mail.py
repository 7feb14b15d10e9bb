"""A rate-limited queue: however many workers run, the mail provider's quota holds."""

from django.core.mail import send_mail

import dbos_django as dbos

MANAGER = "manager@example.com"
OWNER = "owner@example.com"

outbox = dbos.Queue("mail", rate_limit=(30, 60))


@dbos.workflow(name="shop.send_email", queue=outbox)
def send_email(to: str, subject: str, body: str) -> None:
    deliver(to, subject, body)


@dbos.step(retries=8, retry_delay=30, retry_on=OSError)
def deliver(to: str, subject: str, body: str) -> None:
    send_mail(subject, body, None, [to])
