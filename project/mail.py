"""Mail as a job on a rate-limited queue: however many workers run, the provider's quota holds."""

from django.core.mail import send_mail

import dbos_django as dbos

OWNER = "owner@example.com"

outbox = dbos.Queue("mail", rate_limit=(30, 60))


@dbos.step(name="shop.send_email", queue=outbox, retries=8, retry_delay=30, retry_on=OSError)
def send_email(to: str, subject: str, body: str) -> None:
    send_mail(subject, body, None, [to])
