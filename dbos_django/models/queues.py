"""Defines the tables that hold queues' limits and their use of rate limits."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from .base import EngineManager


class QueueState(models.Model):
    """The state of a queue that all workers share. Its limits are ``declared | overrides``."""

    name = models.TextField(primary_key=True, db_collation="C")
    # The limits in the code, which each worker writes when it starts. Null for a queue that was
    # created at run time.
    declared = models.JSONField(null=True)
    # The limits that were set at run time. They survive restarts and deploys.
    overrides = models.JSONField(db_default={})
    paused = models.BooleanField(db_default=False)
    # True once a queue that had no limit for each partition has been changed. The code that starts
    # its workflows passes no partition keys, so a limit that is added later must not demand them.
    keys_optional = models.BooleanField(db_default=False)

    objects = EngineManager["QueueState"]()

    class Meta:
        db_table = "dbos_queues"
        verbose_name = _("queue")
        verbose_name_plural = _("queues")
        default_permissions = ("view",)
        permissions = [
            ("pause_queue", "Can pause and resume queues"),
            ("change_queue", "Can change queues' limits"),
        ]

    def __str__(self) -> str:
        return self.name


class RateUse(models.Model):
    """A number of starts that count against a rate limit until ``expires_at``.

    They are kept apart from the workflows, so deleting a workflow does not give its start back.
    """

    id = models.BigAutoField(primary_key=True)
    queue_name = models.TextField(db_collation="C")
    # The empty string stands for the limit of the whole queue.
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
