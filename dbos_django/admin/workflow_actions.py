"""Defines the actions that cancel, resume, release, send messages to and delete workflows."""

import json
from collections.abc import Iterable
from typing import Any, ClassVar

from django import forms
from django.contrib.admin.models import DELETION
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext, ngettext_lazy

from ..features.lifecycle import amending, cancelling, deleting, previews, resuming
from ..features.messages.sending import send_many
from ..features.queues import run_time
from ..inspection import maps
from ..inspection.stuck import is_blocked
from ..models import OperationOutput, WorkflowStatus
from ..status import LIVE, NO_TOPIC, Status
from . import display, payloads
from .actions import SAMPLE_SIZE, Action, ActionResult, Data, Phrase, ReasonForm
from .plans import Plan
from .workflow_list import LIST_COLUMNS


class WorkflowAction(Action[WorkflowStatus]):
    """This is the base class of the actions on workflows, which may reach their relatives too."""

    def others(self, ids: Iterable[str]) -> list[str]:
        """Returns those of the ids that are not targets."""
        own = set(self.ids)
        return [id for id in ids if id not in own]

    def relatives_card(self, title: object, ids: list[str]) -> list[Data]:
        """Returns the context of a card that lists relatives, or of none if there are none."""
        visible = self.admin.get_queryset(self.request).only(*LIST_COLUMNS)
        rows = visible.filter(pk__in=ids[:SAMPLE_SIZE]).order_by("position")
        more = max(len(ids) - SAMPLE_SIZE, 0)
        return [{"title": title, "total": len(ids), "rows": rows, "more": more}] if ids else []

    def with_relatives(self, result: ActionResult, ids: list[str], log_entry: str) -> ActionResult:
        """Adds to a result the relatives that changed too."""
        if count := len(ids):
            words = ngettext(
                "This also changed %(count)s related workflow.",
                "This also changed %(count)s related workflows.",
                count,
            )
            result.message += f" {display.with_count(words, count)}"
            result.log_entries |= dict.fromkeys(ids, log_entry)
        return result


class RerunForm(ReasonForm):
    """This is the base form of the actions that make a workflow run again."""

    include_forked = forms.BooleanField(
        required=False,
        label=_("Include the workflows that have a fork"),
        help_text=_("The same work may then be done twice."),
    )


class RerunAction(WorkflowAction):
    """This is the base class of the actions that make a workflow run again.

    A fork has taken over its original's work, so running the original too would do that work twice.
    """

    plan_fields: ClassVar[tuple[str, ...]] = ("include_forked",)

    def has_fork(self, row: WorkflowStatus) -> bool:
        # ``was_forked_from`` marks the originals that have a fork, not the forks.
        return row.was_forked_from

    def asks_about_forked(self) -> bool:
        """A user who has picked a single workflow means that one, and is only warned."""
        return len(self.chosen) > 1

    def leave_out_forked(self, data: Data) -> None:
        if self.asks_about_forked() and not data["include_forked"]:
            reason = _("A workflow that has been forked is left out unless you ask for it below.")
            self.leave_out(self.has_fork, reason)

    def needless_fields(self, plan: Plan) -> set[str]:
        asks = self.asks_about_forked() and any(map(self.has_fork, self.chosen))
        return set() if asks else {"include_forked"}


def queue_choices() -> list[tuple[str, object]]:
    return [("", _("The same as before")), *((queue.name, queue.name) for queue in run_time.list())]


class MoveForm(RerunForm):
    """This form lets the user move workflows to another queue or partition."""

    queue = forms.ChoiceField(required=False, label=_("Queue"), choices=queue_choices)
    partition = forms.CharField(
        required=False,
        label=_("Partition"),
        help_text=_("Leave empty to keep the current partition."),
    )


class CancelForm(ReasonForm):
    """This form holds the options of a cancel."""

    children = forms.BooleanField(
        required=False,
        label=_("Cancel the descendants too"),
        help_text=_("Their compensations run too."),
    )
    skip_compensation = forms.BooleanField(
        required=False,
        label=_("Run no compensations"),
        help_text=_("The cancel is then a pause, which Resume undoes."),
    )


class Cancel(WorkflowAction):
    """This action cancels live workflows."""

    name, codename = "cancel", "cancel_workflow"
    label, menu_label, yes = _("Cancel"), _("Cancel selected workflows"), _("Yes, cancel")
    question = Phrase(
        _("Cancel the workflow “%(id)s”?"),
        ngettext_lazy("Cancel %(count)s workflow?", "Cancel %(count)s workflows?", "n"),
    )
    done = Phrase(
        _("Cancelled the workflow “%(id)s”."),
        ngettext_lazy("Cancelled %(count)s workflow.", "Cancelled %(count)s workflows.", "n"),
    )
    effect = _("No further step starts, and a step that is running is told to stop.")
    exclusion = _("Only a workflow that has not ended can be cancelled.")
    dangerous = True
    form_class = CancelForm
    plan_fields = ("children", "skip_compensation")
    preview_template = "admin/dbos_django/previews/cancel.html"

    @classmethod
    def applies(cls, obj: WorkflowStatus) -> bool:
        return obj.status in LIVE or maps.is_held(obj)

    def plan(self, data: Data) -> Plan:
        descendants = self.others(previews.cancelled_with_children(self.ids))
        relatives = descendants if data["children"] else self.others(previews.withdrawn(self.ids))
        compensations = payloads.compensations([*self.ids, *relatives])
        return Plan(
            relatives=relatives,
            amounts={"to_run": 0 if data["skip_compensation"] else compensations.total},
            details={
                "compensations": compensations,
                "spared": len(descendants) - len(relatives),
                "relatives": self.relatives_card(_("Descendants, cancelled too"), relatives),
            },
        )

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        skip = data["skip_compensation"]
        cancelling.cancel_many(self.ids, children=data["children"], compensate=not skip)
        note = ", without compensations" * skip
        return self.with_relatives(
            self.result(f"Cancelled{note}."), plan.relatives, f"Cancelled with an ancestor{note}."
        )


class Resume(RerunAction):
    """This action resumes cancelled, crashed or blocked workflows."""

    name, codename = "resume", "resume_workflow"
    label, menu_label, yes = _("Resume"), _("Resume selected workflows"), _("Yes, resume")
    question = Phrase(
        _("Resume the workflow “%(id)s”?"),
        ngettext_lazy("Resume %(count)s workflow?", "Resume %(count)s workflows?", "n"),
    )
    done = Phrase(
        _("Resumed the workflow “%(id)s”."),
        ngettext_lazy("Resumed %(count)s workflow.", "Resumed %(count)s workflows.", "n"),
    )
    effect = _("A workflow continues from its last checkpoint. Its crash count and deadline reset.")
    exclusion = _(
        "A failed workflow can be retried instead. One that has succeeded or been compensated "
        "can only be forked or rewound. One that has been redacted cannot run again."
    )
    form_class = MoveForm
    preview_template = "admin/dbos_django/previews/resume.html"

    @classmethod
    def applies(cls, obj: WorkflowStatus) -> bool:
        is_finished = obj.status in (Status.SUCCESS, Status.ERROR)
        return not is_finished and obj.undo_id is None and obj.redacted_at is None

    @classmethod
    def offered(cls, obj: WorkflowStatus) -> bool:
        # A queued workflow gets the button too, because resuming can move it to another queue.
        stuck = is_blocked(obj) or obj.status == Status.ENQUEUED
        return cls.applies(obj) and (stuck or obj.status not in LIVE)

    def has_fork(self, row: WorkflowStatus) -> bool:
        """Only a workflow that has stopped counts, since any other runs in any case."""
        return row.was_forked_from and (row.status not in LIVE or is_blocked(row))

    def plan(self, data: Data) -> Plan:
        self.leave_out_forked(data)
        cancelled = [row.pk for row in self.targets if row.status == Status.CANCELLED]
        relatives = self.others(previews.resumed_with(cancelled))
        return Plan(
            relatives=relatives,
            amounts={
                "running": sum(row.status == Status.PENDING for row in self.targets),
                "delayed": sum(row.status == Status.DELAYED for row in self.targets),
                "stopped": sum(row.status not in LIVE for row in self.targets),
                "forked": sum(map(self.has_fork, self.targets)),
            },
        )

    def preview(self, plan: Plan) -> Data:
        title = _("Descendants that were cancelled with them, resumed too")
        steps = OperationOutput.objects.filter(workflow_uuid__in=[*self.ids, *plan.relatives])
        return plan.amounts | {
            "kept": steps.count(),
            "blocked": any(map(is_blocked, self.targets)),
            "relatives": self.relatives_card(title, plan.relatives),
        }

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        queue = data["queue"] or None
        resuming.resume_many(self.ids, queue=queue, partition=data["partition"] or None)
        result = self.result(f"Resumed on the queue “{queue}”." if queue else "Resumed.")
        return self.with_relatives(result, plan.relatives, "Resumed with an ancestor.")


class Release(WorkflowAction):
    """This action starts delayed workflows now."""

    name, codename = "release", "release_workflow"
    label, menu_label, yes = _("Release"), _("Release selected workflows"), _("Yes, release")
    question = Phrase(
        _("Release the workflow “%(id)s”?"),
        ngettext_lazy("Release %(count)s workflow?", "Release %(count)s workflows?", "n"),
    )
    done = Phrase(
        _("Released the workflow “%(id)s”."),
        ngettext_lazy("Released %(count)s workflow.", "Released %(count)s workflows.", "n"),
    )
    effect = _("A delayed workflow joins its queue now.")
    exclusion = _("Only a workflow that was started with a delay can be released.")

    @classmethod
    def applies(cls, obj: WorkflowStatus) -> bool:
        # A compensation that waits for a running step must not start before that step returns.
        # Nor may an item of a map start before its turn.
        return obj.status == Status.DELAYED and obj.reason is None

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        return self.result("Released.", [id for id in self.ids if amending.set_delay(id, 0)])


class SendForm(ReasonForm):
    """This form takes a topic and a JSON message."""

    topic = forms.CharField(
        required=False, label=_("Topic"), help_text=_("Leave empty if recv() names no topic.")
    )
    message = forms.CharField(
        label=_("Message"),
        widget=forms.Textarea({"rows": 5}),
        help_text=_('JSON, such as true, "text" or {"id": 7}.'),
    )

    def clean_message(self) -> Any:
        try:
            return json.loads(self.cleaned_data["message"])
        except (ValueError, RecursionError) as error:
            problem = _("This is not JSON (%(error)s). Put plain text in double quotes.")
            raise forms.ValidationError(problem, params={"error": error}) from error


class Send(WorkflowAction):
    """This action sends a message to live workflows."""

    name, codename = "send", "send_message"
    label, yes = _("Send a message"), _("Yes, send a message")
    menu_label = _("Send a message to selected workflows")
    question = Phrase(
        _("Send a message to the workflow “%(id)s”?"),
        ngettext_lazy(
            "Send a message to %(count)s workflow?", "Send a message to %(count)s workflows?", "n"
        ),
    )
    done = Phrase(
        _("Sent a message to the workflow “%(id)s”."),
        ngettext_lazy(
            "Sent a message to %(count)s workflow.", "Sent a message to %(count)s workflows.", "n"
        ),
    )
    effect = _("The message is kept until the workflow asks for one on that topic.")
    exclusion = _("A workflow that has ended cannot receive messages.")
    form_class = SendForm

    @classmethod
    def applies(cls, obj: WorkflowStatus) -> bool:
        return obj.status in LIVE

    def initial(self) -> Data:
        awaited = {row.suspend_key for row in self.targets if row.suspend_key}
        topic = awaited.pop() if len(awaited) == 1 else None
        return {"topic": None if topic == NO_TOPIC else topic}

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        topic = data["topic"] or None
        send_many([(id, data["message"], topic, None) for id in self.ids])
        return self.result(
            f"Sent a message on the topic “{topic}”." if topic else "Sent a message."
        )


class DeleteForm(ReasonForm):
    """This form holds the options of a delete."""

    children = forms.BooleanField(required=False, label=_("Delete the descendants too"))


class Delete(WorkflowAction):
    """This action deletes workflows."""

    name, codename = "delete", "delete_workflow"
    label, menu_label, yes = _("Delete"), _("Delete selected workflows"), _("Yes, delete")
    question = Phrase(
        _("Delete the workflow “%(id)s”?"),
        ngettext_lazy("Delete %(count)s workflow?", "Delete %(count)s workflows?", "n"),
    )
    done = Phrase(
        _("Deleted the workflow “%(id)s”."),
        ngettext_lazy("Deleted %(count)s workflow.", "Deleted %(count)s workflows.", "n"),
    )
    effect = _("Steps, payloads and messages are erased too, for good. Nothing is compensated.")
    dangerous = True
    form_class = DeleteForm
    plan_fields = ("children",)
    preview_template = "admin/dbos_django/previews/delete.html"
    log_flag = DELETION

    def plan(self, data: Data) -> Plan:
        tree = previews.deleted_with_children(self.ids)
        descendants = self.others(member.id for member in tree)
        relatives = descendants if data["children"] else []
        deleted = {*self.ids, *relatives}
        return Plan(
            relatives=relatives,
            amounts={"live": sum(member.live for member in tree if member.id in deleted)},
            details={
                "spared": len(descendants) - len(relatives),
                "relatives": self.relatives_card(_("Descendants, deleted too"), relatives),
            },
        )

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        deleting.delete_many([*self.ids, *plan.relatives])
        result = self.result("Deleted.")
        return self.with_relatives(result, plan.relatives, "Deleted with an ancestor.")
