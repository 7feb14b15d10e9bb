"""Retrying workflows, with a preview of the steps and the relatives that go on."""

from typing import Any

from django import forms

from ..features.retry import retrying
from ..formatting import counted
from ..inspection import stuck
from ..models import OperationOutput, WorkflowStatus
from .actions import SAMPLE, ActionResult, ReasonForm
from .workflow_actions import WorkflowAction
from .workflow_list import COLUMNS


class RetryForm(ReasonForm):
    new_keys = forms.BooleanField(
        required=False,
        label="Use new idempotency keys",
        help_text="For a service that repeats its refusal of a key. It will see a new request.",
    )


class Retry(WorkflowAction):
    name, label, codename = "retry", "Retry", "retry_workflow"
    effect = "A workflow goes on from its failure, under its own id. What succeeded is kept."
    exclusion = "Only a failed, blocked or crashed one that was not compensated can be retried."
    form_class = RetryForm
    preview_template = "admin/dbos_django/previews/retry.html"

    @classmethod
    def applies(cls, obj: WorkflowStatus) -> bool:
        return stuck.is_retryable(obj)

    def preview(self, data: dict[str, Any]) -> dict[str, Any]:
        plan = retrying.preview(self.ids)
        visible = self.admin.get_queryset(self.request).only(*COLUMNS)
        failed = [(id, step) for id, trace in plan.traces.items() for step in trace["steps"]]
        steps = OperationOutput.objects.filter(
            pk__in=failed[:SAMPLE], workflow_uuid__in=visible.values("pk")
        )
        relatives = {
            "Ancestors that failed because of it, retried too": plan.ancestors,
            "Descendants that are needed, retried too": plan.descendants,
            "Waited for, but outside the tree and not retried": plan.outsiders,
        }
        return {
            "failed": len(failed),
            "steps": steps.values("workflow_uuid", "function_id", "function_name"),
            "unnamed": max(len(failed) - SAMPLE, 0),
            "superseded": sum(len(trace["reactions"]) for trace in plan.traces.values()),
            "blocked": any(plan.members[id].blocked for id in plan.traces),
            "forked": WorkflowStatus.objects.filter(pk__in=plan.ids, was_forked_from=True).count(),
            "relatives": [
                (title, len(ids), visible.filter(pk__in=list(ids)[:SAMPLE]).order_by("position"))
                for title, ids in relatives.items()
                if ids
            ],
        }

    def apply(self, data: dict[str, Any]) -> ActionResult:
        retried = retrying.retry_and_list(self.ids, new_keys=data["new_keys"])
        note, asked = ", with new idempotency keys" * data["new_keys"], set(self.ids)
        done = self.done("Retried", [id for id in retried if id in asked], note)
        if relatives := [id for id in retried if id not in asked]:
            done.message += f" {counted(len(relatives), 'related workflow')} went on too."
            done.entries |= dict.fromkeys(relatives, f"Retried along with a relative{note}.")
        return done
