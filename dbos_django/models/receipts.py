"""Defines the table that keeps the admin from making a confirmed change twice."""

from django.db import models

from .base import EngineManager


class Receipt(models.Model):
    """The record that a form in the admin has been submitted, and what the user was told.

    It commits with the change itself. The admin's log cannot serve for this, because a project may
    keep that in another database.
    """

    # The random key that the form carried.
    key = models.UUIDField(primary_key=True)
    # A digest of what the form asked for.
    digest = models.TextField(db_collation="C")
    message = models.TextField()
    url = models.TextField()
    created_at = models.BigIntegerField()

    objects = EngineManager["Receipt"]()

    class Meta:
        db_table = "dbos_receipts"
        default_permissions = ()
        indexes = [
            models.Index(fields=["digest"], name="dbos_receipt_digests"),
            models.Index(fields=["created_at"], name="dbos_receipt_ages"),
        ]

    def __str__(self) -> str:
        return self.message
