"""Defines the actions that cancel, resume, release, send messages to and delete workflows."""

import json
from typing import Any

from django import forms
from django.contrib.admin.models import DELETION
from django.db.models import QuerySet

from .. import arguments
from ..features import messages
from ..features.lifecycle import amending, cancelling, deleting, resuming
from ..features.queues import run_time
from ..inspection.stuck import is_blocked
from ..models import OperationOutput, WorkflowStatus
from ..status import LIVE, NO_TOPIC, UNDO_WORKFLOW, Reason, Status
from . import payloads
from .actions import Action, ActionResult, ReasonForm

WorkflowAction = Action[WorkflowStatus]


def queue_choices() -> list[tuple[str, str]]:
    return [("", "The same as before"), *((queue.name, queue.name) for queue in run_time.list())]


def _other_children(ids: list[str], rows: QuerySet[Any]) -> int:
    """Counts the children of these workflows that are not themselves among them."""
    children = rows.filter(parent_workflow_id__in=ids)
    return children.exclude(pk__in=ids).count()


class MoveForm(ReasonForm):
    """This form lets the user move workflows to another queue or partition."""

    queue = forms.ChoiceField(required=False, choices=queue_choices)
    partition = forms.CharField(
        required=False, help_text="Leave empty to keep the current partition."
    )


class CancelForm(ReasonForm):
    """This form holds the options of a cancel."""

    children = forms.BooleanField(
        required=False, label="Cancel the descendants too", help_text="Their compensations run too."
    )
    skip_compensation = forms.BooleanField(
        required=False,
        label="Run no compensations",
        help_text="The cancel is then a pause, which Resume undoes.",
    )


class Cancel(WorkflowAction):
    """This action cancels live workflows."""

    name, label, codename = "cancel", "Cancel", "cancel_workflow"
    effect = "No further step starts, and a step that is running is told to stop."
    exclusion = "Only a workflow that has not ended can be cancelled."
    dangerous = True
    form_class = CancelForm
    preview_template = "admin/dbos_django/previews/cancel.html"

    @classmethod
    def applies(cls, obj: WorkflowStatus) -> bool:
        return obj.status in LIVE

    def preview(self, data: dict[str, Any]) -> dict[str, Any]:
        live = WorkflowStatus.objects.live().exclude(name=UNDO_WORKFLOW)
        return {
            "compensations": payloads.compensations(self.ids),
            "children": _other_children(self.ids, live),
        }

    def apply(self, data: dict[str, Any]) -> ActionResult:
        skip = data["skip_compensation"]
        moved = cancelling.cancel_many(self.ids, children=data["children"], compensate=not skip)
        return self.result("Cancelled", moved, ", without compensations" * skip)


class Resume(WorkflowAction):
    """This action resumes cancelled, crashed or blocked workflows."""

    name, label, codename = "resume", "Resume", "resume_workflow"
    effect = "A workflow continues from its last checkpoint. Its crash count and deadline reset."
    exclusion = (
        "A failed workflow can be retried instead. One that has succeeded or been compensated "
        "can only be forked or rewound."
    )
    form_class = MoveForm
    preview_template = "admin/dbos_django/previews/resume.html"

    @classmethod
    def applies(cls, obj: WorkflowStatus) -> bool:
        return obj.status not in (Status.SUCCESS, Status.ERROR) and obj.undo_id is None

    @classmethod
    def offered(cls, obj: WorkflowStatus) -> bool:
        # A queued workflow gets the button too, because resuming can move it to another queue.
        stuck = is_blocked(obj) or obj.status == Status.ENQUEUED
        return cls.applies(obj) and (stuck or obj.status not in LIVE)

    def preview(self, data: dict[str, Any]) -> dict[str, Any]:
        return {
            "kept": OperationOutput.objects.filter(workflow_uuid__in=self.ids).count(),
            "running": sum(row.status == Status.PENDING for row in self.targets),
            "delayed": sum(row.status == Status.DELAYED for row in self.targets),
            "blocked": sum(is_blocked(row) for row in self.targets),
        }

    def apply(self, data: dict[str, Any]) -> ActionResult:
        queue = data["queue"] or None
        resuming.resume_many(self.ids, queue=queue, partition=data["partition"] or None)
        return self.result("Resumed", note=f" on the queue “{queue}”" if queue else "")


class Release(WorkflowAction):
    """This action starts delayed workflows now."""

    name, label, codename = "release", "Release", "release_workflow"
    effect = "A delayed workflow joins its queue now."
    exclusion = "Only a workflow that was started with a delay can be released."

    @classmethod
    def applies(cls, obj: WorkflowStatus) -> bool:
        # A compensation that waits for a running step must not start before that step returns.
        return obj.status == Status.DELAYED and obj.reason != Reason.AWAITING_STEP

    def apply(self, data: dict[str, Any]) -> ActionResult:
        return self.result("Released", [id for id in sorted(self.ids) if amending.set_delay(id, 0)])


class SendForm(ReasonForm):
    """This form takes a topic and a JSON message."""

    topic = forms.CharField(required=False, help_text="Leave empty if recv() names no topic.")
    message = forms.CharField(
        widget=forms.Textarea({"rows": 5}), help_text='JSON, such as true, "text" or {"id": 7}.'
    )
    # An idempotency key, so that submitting the page twice sends only one message.
    key = forms.CharField(required=False, widget=forms.HiddenInput)

    def clean_message(self) -> Any:
        try:
            return json.loads(self.cleaned_data["message"])
        except (ValueError, RecursionError) as error:
            raise forms.ValidationError(
                f"This is not JSON ({error}). Put plain text in double quotes."
            ) from error


class Send(WorkflowAction):
    """This action sends a message to live workflows."""

    name, label, codename = "send", "Send a message to", "send_message"
    button = "Send a message"
    effect = "The message is kept until the workflow asks for one on that topic."
    exclusion = "A workflow that has ended cannot receive messages."
    form_class = SendForm

    @classmethod
    def applies(cls, obj: WorkflowStatus) -> bool:
        return obj.status in LIVE

    def initial(self) -> dict[str, Any]:
        awaited = {row.suspend_key for row in self.targets if row.suspend_key}
        topic = awaited.pop() if len(awaited) == 1 else None
        return {"topic": None if topic == NO_TOPIC else topic, "key": arguments.new_id()}

    def apply(self, data: dict[str, Any]) -> ActionResult:
        topic, key = data["topic"] or None, data["key"] or None
        sent = messages.send_many([(id, data["message"], topic, key) for id in self.ids])
        reached = [id for id, live in zip(self.ids, sent, strict=True) if live]
        about = f" on the topic “{topic}”" if topic else ""
        result = self.result(f"Sent a message{about} to", reached)
        return ActionResult(result.message, dict.fromkeys(reached, f"Sent a message{about}."))


class DeleteForm(ReasonForm):
    """This form holds the options of a delete."""

    children = forms.BooleanField(required=False, label="Delete the descendants too")


class Delete(WorkflowAction):
    """This action deletes workflows."""

    name, label, codename = "delete", "Delete", "delete_workflow"
    effect = "Steps, payloads and messages are erased too, for good. Nothing is compensated."
    dangerous = True
    form_class = DeleteForm
    preview_template = "admin/dbos_django/previews/delete.html"
    log_flag = DELETION

    def preview(self, data: dict[str, Any]) -> dict[str, Any]:
        return {
            "live": sum(row.status in LIVE for row in self.targets),
            "children": _other_children(self.ids, WorkflowStatus.objects.all()),
        }

    def apply(self, data: dict[str, Any]) -> ActionResult:
        count = deleting.delete_many(self.ids, children=data["children"])
        result = self.result("Deleted", note=", with descendants" * (count > len(self.ids)))
        if self.request.POST.get("action") is None:
            result.url = self.admin.url("changelist")
        return result
