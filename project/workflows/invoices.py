"""Dunning: charge an overdue invoice again on days 1, 3 and 7, and stop once it is paid."""

from datetime import timedelta
from itertools import pairwise

import dbos_django as dbos
from project import gateway
from project.models import Invoice
from project.workflows.mail import send_email

PAID = dbos.Topic[None]("paid")
RETRY_DAYS = (1, 3, 7)


@dbos.workflow(name="shop.dunning")
def dunning(invoice_id: int, email: str) -> bool:
    """Whether the invoice was paid in the end."""
    for previous, day in pairwise((0, *RETRY_DAYS)):
        winner, _ = dbos.select(dbos.message(PAID), dbos.timer(timedelta(days=day - previous)))
        if winner == 0:
            return True
        try:
            collect(invoice_id)
        except (gateway.CardDeclined, gateway.GatewayTimeout) as error:
            send_email.start(email, f"Invoice {invoice_id} is overdue", str(error))
        else:
            mark_paid(invoice_id)
            return True
    return not write_off(invoice_id)


@dbos.step(retries=5, retry_on=gateway.GatewayTimeout)
def collect(invoice_id: int) -> None:
    invoice = Invoice.objects.get(pk=invoice_id)
    if invoice.status == Invoice.Status.PAID:  # Since the timer fired.
        return
    key = dbos.current().idempotency_key
    gateway.charge(invoice.card, invoice.amount, reference=invoice.workflow_id, key=key)


@dbos.transaction
def mark_paid(invoice_id: int) -> None:
    Invoice.objects.filter(pk=invoice_id).update(status=Invoice.Status.PAID)


@dbos.transaction
def write_off(invoice_id: int) -> bool:
    """False if a payment came in at the last moment."""
    overdue = Invoice.objects.filter(pk=invoice_id, status=Invoice.Status.OVERDUE)
    return overdue.update(status=Invoice.Status.WRITTEN_OFF) > 0
