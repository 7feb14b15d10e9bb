"""Defines the tables for messages, events and streams.

The migration gives each an immediate foreign key that cascades in the database. Django's own
foreign keys are deferred and do not cascade there, which would break sending and deleting from
DBOS's clients.
"""

from django.db import models
from django.db.models import Q
from django.db.models.signals import post_save

from .base import (
    NEXT_POSITION,
    NOW,
    RANDOM_UUID,
    EngineManager,
    id_field,
    keep_order,
    workflow_relation,
)


class Notification(models.Model):
    """A message to a workflow. The name is DBOS's, and is unrelated to Postgres's NOTIFY.

    The row stays after the message is received, because its idempotency key, forks and rewinds
    still need it.
    """

    message_uuid = id_field(primary_key=True, db_default=RANDOM_UUID)
    destination_uuid = id_field()
    workflow = workflow_relation("messages", "destination_uuid")
    topic = models.TextField(null=True)
    message = models.TextField()
    serialization = models.TextField(null=True)
    created_at_epoch_ms = models.BigIntegerField(db_default=NOW)
    consumed = models.BooleanField(db_default=False)
    consumed_by_function_id = models.IntegerField(null=True)
    position = models.BigIntegerField(db_default=NEXT_POSITION)
    # Only a request has these. ``features.request_rows`` explains them.
    request_state = models.TextField(null=True)
    expires_at = models.BigIntegerField(null=True)
    answer = models.TextField(null=True)
    answer_serialization = models.TextField(null=True)

    objects = EngineManager["Notification"]()

    class Meta:
        db_table = "dbos_notifications"
        verbose_name = "message"
        default_permissions = ()
        indexes = [
            models.Index(fields=["destination_uuid"], name="dbos_mailbox"),
            models.Index(
                fields=["destination_uuid", "topic", "position"],
                condition=Q(consumed=False),
                name="dbos_unread",
            ),
        ]

    def __str__(self) -> str:
        return f"message to {self.destination_uuid}"


class KeyedValue(models.Model):
    """The abstract base of the values that a workflow publishes under a key."""

    workflow_uuid = id_field()
    key = models.TextField()
    value = models.TextField()
    serialization = models.TextField(null=True)

    class Meta:
        abstract = True
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.key} of {self.workflow_uuid}"


class WorkflowEvent(KeyedValue):
    """The current value of one of a workflow's events."""

    pk = models.CompositePrimaryKey("workflow_uuid", "key")
    workflow = workflow_relation("events")

    objects = EngineManager["WorkflowEvent"]()

    class Meta(KeyedValue.Meta):
        db_table = "dbos_workflow_events"


class WorkflowEventHistory(KeyedValue):
    """One value that an event has had, kept so that a fork or a rewind can restore it."""

    pk = models.CompositePrimaryKey("workflow_uuid", "function_id", "key")
    workflow = workflow_relation("event_history")
    function_id = models.IntegerField()

    objects = EngineManager["WorkflowEventHistory"]()

    class Meta(KeyedValue.Meta):
        db_table = "dbos_workflow_events_history"


class StreamValue(KeyedValue):
    """One value in a workflow's stream."""

    pk = models.CompositePrimaryKey("workflow_uuid", "key", "offset")
    workflow = workflow_relation("stream_values")
    offset = models.IntegerField()
    function_id = models.IntegerField(db_default=0)
    # The ``StreamDraft`` that it belongs to, if a step wrote it, and whether that was discarded.
    draft = models.BigIntegerField(null=True)
    discarded = models.BooleanField(null=True)

    objects = EngineManager["StreamValue"]()

    class Meta(KeyedValue.Meta):
        db_table = "dbos_streams"


class StreamDraft(models.Model):
    """The values that one attempt of a step has written to one stream."""

    draft = models.BigIntegerField(primary_key=True)
    # The workflow and the step that wrote it.
    workflow_uuid = id_field()
    function_id = models.IntegerField()
    # The workflow that has the stream. It is the same one, or its root.
    stream_uuid = id_field()
    key = models.TextField()
    first_offset = models.IntegerField()
    # How many values have been committed in batches, so that a repeated batch adds none twice.
    written = models.IntegerField(db_default=0)
    # The stream's length when it was discarded. A reader that is further on already knows.
    discarded_at = models.IntegerField(null=True)

    objects = EngineManager["StreamDraft"]()

    class Meta:
        db_table = "dbos_stream_drafts"
        default_permissions = ()
        indexes = [
            models.Index(fields=["workflow_uuid", "function_id"], name="dbos_drafts_of_step"),
            models.Index(
                fields=["stream_uuid", "key", "discarded_at"],
                condition=Q(discarded_at__isnull=False),
                name="dbos_discarded_drafts",
            ),
        ]

    def __str__(self) -> str:
        return f"draft of {self.key} of {self.stream_uuid}"


post_save.connect(keep_order, Notification)
