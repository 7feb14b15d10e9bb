"""The engine's own bookkeeping: who is alive, and who must be woken."""

from django.db import models

from .base import NOW, EngineManager, id_field


class Worker(models.Model):
    """A ``runworkflows`` process. The row goes when it stops or is declared dead."""

    id = models.TextField(primary_key=True)
    host = models.TextField()
    pid = models.IntegerField()
    application_name = models.TextField(null=True)
    application_version = models.TextField(null=True)
    # Null serves every queue.
    queues = models.JSONField(null=True)
    workflow_names = models.JSONField()
    concurrency = models.IntegerField()
    running = models.IntegerField(db_default=0)
    stopping = models.BooleanField(db_default=False)
    # How long the slowest of its loops has gone without a turn.
    stalled_ms = models.BigIntegerField(db_default=0)
    started_at = models.BigIntegerField(db_default=NOW)
    heartbeat_at = models.BigIntegerField(db_default=NOW)
    lease_ms = models.BigIntegerField()
    # An advisory lock that its heartbeat's session holds. Null behind a pooler.
    session_lock = models.BigIntegerField(null=True)

    objects = EngineManager["Worker"]()

    class Meta:
        db_table = "dbos_workers"
        default_permissions = ("view",)

    def __str__(self) -> str:
        return self.id


class Waiter(models.Model):
    """One thing that a parked workflow waits for. Written only under that workflow's row lock."""

    id = models.BigAutoField(primary_key=True)
    workflow_uuid = id_field()
    # "message", "result", "event" or "stream".
    kind = models.TextField()
    target_uuid = id_field()
    key = models.TextField(null=True)
    stream_offset = models.IntegerField(null=True)
    # Results that are needed together share a number, and only the last of them wakes.
    batch = models.IntegerField(null=True)
    # A failure wakes at once, whatever is left of the batch.
    fail_fast = models.BooleanField(db_default=False)

    objects = EngineManager["Waiter"]()

    class Meta:
        db_table = "dbos_waiters"
        default_permissions = ()
        indexes = [
            models.Index(fields=["workflow_uuid", "batch"], name="dbos_waits_of"),
            models.Index(fields=["target_uuid"], name="dbos_waits_for"),
        ]

    def __str__(self) -> str:
        return f"{self.workflow_uuid} waits for a {self.kind} of {self.target_uuid}"


class WakeUp(models.Model):
    """A request to look at waits again. Inserting one blocks nobody, and cannot be lost."""

    id = models.BigAutoField(primary_key=True)
    workflow_uuid = id_field()
    # True: look at this workflow's own waits. False: look at the waits for it.
    own = models.BooleanField(db_default=False)

    objects = EngineManager["WakeUp"]()

    class Meta:
        db_table = "dbos_wakeups"
        default_permissions = ()

    def __str__(self) -> str:
        return f"wake-up about {self.workflow_uuid}"
