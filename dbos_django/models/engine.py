"""Defines the tables that record which workers are alive and which workflows must be woken."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from .base import NOW, EngineManager, id_field


class Worker(models.Model):
    """A running ``runworkflows`` process. The row is deleted when it stops or is declared dead."""

    id = models.TextField(primary_key=True)
    host = models.TextField()
    pid = models.IntegerField()
    application_name = models.TextField(null=True)
    application_version = models.TextField(null=True)
    # The names of the queues that it serves. Null means all of them.
    queues = models.JSONField(null=True)
    workflow_names = models.JSONField()
    concurrency = models.IntegerField()
    running = models.IntegerField(db_default=0)
    stopping = models.BooleanField(db_default=False)
    # How long it has been unable to make progress, for example because one of its loops hangs.
    stalled_ms = models.BigIntegerField(db_default=0)
    # What its processes use in all. A worker of a release that does not report these has nulls.
    processes = models.IntegerField(null=True)
    threads = models.IntegerField(null=True)
    memory = models.BigIntegerField(null=True)
    connections = models.IntegerField(null=True)
    started_at = models.BigIntegerField(db_default=NOW)
    heartbeat_at = models.BigIntegerField(db_default=NOW)
    lease_ms = models.BigIntegerField()
    # The advisory lock that its heartbeat's connection holds. If the lock is free, the connection
    # has gone. Null if the worker connects through a pooler.
    session_lock = models.BigIntegerField(null=True)

    objects = EngineManager["Worker"]()

    class Meta:
        db_table = "dbos_workers"
        verbose_name = _("worker")
        verbose_name_plural = _("workers")
        default_permissions = ("view",)

    def __str__(self) -> str:
        return self.id


class AbandonedAttempt(models.Model):
    """An attempt of a step that is still running after its timeout.

    There is a row for its workflow and for each ancestor, whose compensations must wait for it.
    """

    id = models.BigAutoField(primary_key=True)
    attempt = models.TextField()
    workflow_uuid = id_field()
    # The worker, and which of its processes the attempt is in.
    worker_id = models.TextField()
    process = models.TextField()

    objects = EngineManager["AbandonedAttempt"]()

    class Meta:
        db_table = "dbos_abandoned_attempts"
        default_permissions = ()

    def __str__(self) -> str:
        return f"abandoned attempt of {self.workflow_uuid}"


class Waiter(models.Model):
    """One thing that a suspended workflow is waiting for.

    These rows are changed only while that workflow's status row is locked.
    """

    id = models.BigAutoField(primary_key=True)
    workflow_uuid = id_field()
    # "message", "answer", "result", "event", "stream", "map" or "remote". A remote wait has the
    # waiter as its target, and its key says what it awaits of which DBOS application.
    kind = models.TextField()
    # The workflow that is watched, and the topic, the request's id or the event's or stream's key.
    target_uuid = id_field()
    key = models.TextField(null=True)
    stream_offset = models.IntegerField(null=True)
    # Waits for results that are all needed have the same batch number. The workflow is woken when
    # the last of them is over.
    batch = models.IntegerField(null=True)
    # If true, a failure of the target wakes the workflow without waiting for the rest of the batch.
    fail_fast = models.BooleanField(db_default=False)

    objects = EngineManager["Waiter"]()

    class Meta:
        db_table = "dbos_waiters"
        default_permissions = ()
        indexes = [
            models.Index(fields=["workflow_uuid", "batch"], name="dbos_waits_of"),
            models.Index(fields=["target_uuid"], name="dbos_waits_for"),
            models.Index(
                fields=["id"], condition=models.Q(kind="remote"), name="dbos_remote_waits"
            ),
        ]

    def __str__(self) -> str:
        return f"{self.workflow_uuid} waits for a {self.kind} of {self.target_uuid}"


class WakeUp(models.Model):
    """A request that a worker check whether some waits are over.

    It is inserted in the transaction that makes the change, so it cannot be lost, and it locks no
    row of the waiting workflow.
    """

    id = models.BigAutoField(primary_key=True)
    workflow_uuid = id_field()
    # If true, check this workflow's own waits. If false, check the waits that have it as their
    # target.
    own = models.BooleanField(db_default=False)
    # The workflow's name, if a stock DBOS client has cancelled it. No Django code ran then, so the
    # worker that takes this row sends the signal.
    cancelled_name = models.TextField(null=True)

    objects = EngineManager["WakeUp"]()

    class Meta:
        db_table = "dbos_wakeups"
        default_permissions = ()

    def __str__(self) -> str:
        return f"wake-up about {self.workflow_uuid}"
