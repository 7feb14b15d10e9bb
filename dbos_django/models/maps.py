"""Defines the table that holds each call of ``dbos.map``."""

from django.db import models
from django.db.models import Q

from .base import EngineManager, id_field


class MapCall(models.Model):
    """One call of ``dbos.map``. Its items are the workflows that have its id as ``call_id``."""

    id = id_field(primary_key=True)
    # The workflow that made the call, and the name of the step or workflow that its items run.
    workflow_uuid = id_field()
    name = models.TextField()
    total = models.IntegerField()
    concurrency = models.IntegerField(null=True)
    on_error = models.TextField()
    # The deadline that its items have inherited.
    deadline = models.BigIntegerField(null=True)
    # True while it has no item to wait for.
    is_over = models.BooleanField(db_default=False)

    objects = EngineManager["MapCall"]()

    class Meta:
        db_table = "dbos_maps"
        default_permissions = ()
        indexes = [
            models.Index(fields=["workflow_uuid"], name="dbos_maps_of"),
            models.Index(fields=["id"], condition=Q(is_over=False), name="dbos_open_maps"),
        ]

    def __str__(self) -> str:
        return self.id
