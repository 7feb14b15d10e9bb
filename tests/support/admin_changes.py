"""Every change that the admin offers, and objects for each to work on."""

import dbos_django as dbos
from dbos_django.models import QueueState, Schedule, Worker, WorkflowStatus
from tests.support.admin import log, ran, sale, waiter

PERIOD = {"start": "2024-01-01", "end": "2024-01-02"}
#: The model, the object, the action, its permission, and the fields that it needs.
CHANGES = [
    (WorkflowStatus, "live", "cancel", "cancel_workflow", {}),
    (WorkflowStatus, "live", "resume", "resume_workflow", {}),
    (WorkflowStatus, "live", "send", "send_message", {"message": "1"}),
    (WorkflowStatus, "failed", "retry", "retry_workflow", {}),
    (WorkflowStatus, "failed", "fork", "fork_workflow", {}),
    (WorkflowStatus, "failed", "rewind", "rewind_workflow", {}),
    (WorkflowStatus, "failed", "delete", "delete_workflow", {}),
    (WorkflowStatus, "delayed", "release", "release_workflow", {}),
    (QueueState, "mail", "pause", "pause_queue", {}),
    (QueueState, "shipping", "resume", "pause_queue", {}),
    (QueueState, "mail", "limits", "change_queue", {"concurrency": 3}),
    (QueueState, "shipping", "reset", "change_queue", {}),
    (Schedule, "on", "pause", "pause_schedule", {}),
    (Schedule, "off", "resume", "pause_schedule", {}),
    (Schedule, "on", "trigger", "trigger_schedule", {}),
    (Schedule, "on", "backfill", "backfill_schedule", PERIOD),
    (Schedule, "off", "reset", "change_schedule", {}),
    (Schedule, "on", "delete", "delete_schedule", {}),
]


def fill_world():
    ran(waiter, "live", "SECRET"), ran(sale, "failed", "SECRET"), ran(waiter, "delayed", delay=999)
    dbos.send("live", "SECRET", "unread")
    dbos.queues.update("shipping", concurrency=1), dbos.queues.pause("shipping")
    for name in ("on", "off"):
        dbos.schedules.create(name, dbos.named("elsewhere"), "0 6 * * *", args=("SECRET",))
    Schedule.objects.filter(name="off").update(declaration="digest")
    dbos.schedules.update("off", every=60), dbos.schedules.pause("off")
    Worker.objects.get_or_create(
        id="one", host="h", pid=1, workflow_names=[], concurrency=1, lease_ms=9999
    )


def everything():
    tables = (WorkflowStatus, QueueState, Schedule, Worker)
    return [list(model.objects.order_by("pk").values()) for model in tables], log()
