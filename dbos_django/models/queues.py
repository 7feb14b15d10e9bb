"""Queues' limits, and what has been spent of their rates."""

from django.db import models

from .base import EngineManager


class QueueState(models.Model):
    """A queue as all workers see it. Its limits are ``declared | overrides``."""

    name = models.TextField(primary_key=True, db_collation="C")
    # From the code, rewritten by each worker that starts. Null for a queue made at run time.
    declared = models.JSONField(null=True)
    # From operators, which no restart touches.
    overrides = models.JSONField(db_default={})
    paused = models.BooleanField(db_default=False)

    objects = EngineManager["QueueState"]()

    class Meta:
        db_table = "dbos_queues"
        verbose_name = "queue"
        default_permissions = ("view",)
        permissions = [
            ("pause_queue", "Can pause and resume queues"),
            ("change_queue", "Can change queues' limits"),
        ]

    def __str__(self) -> str:
        return self.name


class RateUse(models.Model):
    """Starts that count against a rate limit until they expire. Deletion refunds none."""

    id = models.BigAutoField(primary_key=True)
    queue_name = models.TextField(db_collation="C")
    # Empty for the queue's own limit.
    partition_key = models.TextField(db_collation="C")
    starts = models.IntegerField()
    expires_at = models.BigIntegerField()

    objects = EngineManager["RateUse"]()

    class Meta:
        db_table = "dbos_rate_uses"
        default_permissions = ()
        indexes = [
            models.Index(fields=["queue_name", "partition_key", "expires_at"], name="dbos_rates"),
        ]

    def __str__(self) -> str:
        return f"{self.starts} starts on {self.queue_name}"
