"""Invoices and their dunning: a workflow and its steps as the methods of a model."""

from datetime import timedelta
from decimal import Decimal

from django.core.validators import MinValueValidator
from django.db import models

import dbos_django as dbos
from dbos_django.models import WorkflowQuerySet, WorkflowStatus
from project import gateway
from project.mail import send_email

PAID = dbos.Topic[None]("paid")
CHARGE_NOW = dbos.Request[None, str]("charge now")
RETRY_DAYS = (1, 3, 7)


class Invoice(models.Model):
    """An overdue bill. Adding one in the admin starts its dunning."""

    class Status(models.TextChoices):
        OVERDUE = "overdue"
        PAID = "paid"
        WRITTEN_OFF = "written_off"

    email = models.EmailField()
    amount = models.DecimalField(
        max_digits=10, decimal_places=2, validators=[MinValueValidator(Decimal("0.01"))]
    )
    card = models.CharField(choices=gateway.Card, default=gateway.Card.DECLINED)
    status = models.CharField(choices=Status, default=Status.OVERDUE, editable=False)
    declines = models.PositiveSmallIntegerField(db_default=0, editable=False)

    def __str__(self) -> str:
        return f"Invoice {self.pk}"

    @property
    def workflow_id(self) -> str:
        return f"invoice-{self.pk}"

    def dunnings(self) -> WorkflowQuerySet:
        """Its dunning while that is live, or an operator's fork of it."""
        return WorkflowStatus.objects.about(self).live().filter(name=Invoice.dunning.name)

    @dbos.workflow(name="shop.Invoice.dunning")
    def dunning(self) -> bool:
        """Charges it on days 1, 3 and 7, and whenever asked. Returns whether it was paid."""
        began = dbos.now()
        for day in RETRY_DAYS:
            is_due = False
            while not is_due:
                due = dbos.timer(began + timedelta(days=day))
                winner, request = dbos.select(PAID, CHARGE_NOW, due)
                if winner == 0:
                    return True
                is_due = request is None
                try:
                    outcome = self.collect()
                except (gateway.CardDeclined, gateway.GatewayTimeout) as error:
                    if is_due:
                        self.remind(str(error))
                    else:
                        request.reject(error)
                else:
                    if not is_due:
                        request.reply(outcome)
                    return True
        return not self.write_off()

    @dbos.step(retries=5, retry_on=gateway.GatewayTimeout)
    def collect(self) -> str:
        """Charges the card. ``self`` is loaded afresh, so it has the card of today."""
        if self.status == Invoice.Status.PAID:
            return f"{self} was paid already."
        row = Invoice.objects.filter(pk=self.pk)
        # Only a decline proves that no money has moved. Until then every try has the same key, even
        # on another day or in a fork, so the card is charged once.
        key = f"{self.workflow_id}-{self.declines}"
        try:
            receipt = gateway.charge(self.card, self.amount, reference=self.workflow_id, key=key)
        except gateway.CardDeclined:
            row.update(declines=self.declines + 1)
            raise
        row.update(status=Invoice.Status.PAID)
        return f"{self} is paid, with the receipt {receipt}."

    @dbos.transaction
    def remind(self, problem: str) -> None:
        if self.status == Invoice.Status.OVERDUE:
            send_email.start(self.email, f"{self} is overdue", problem)

    @dbos.transaction
    def write_off(self) -> bool:
        """Returns False if a payment came in at the last moment."""
        if self.status == Invoice.Status.PAID:
            return False
        self.status = Invoice.Status.WRITTEN_OFF
        self.save(update_fields=["status"])
        return True
