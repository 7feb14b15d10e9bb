"""Defines the action that retries workflows."""

from typing import Any

from django import forms

from ..features.retry import retrying
from ..formatting import counted
from ..inspection import stuck
from ..models import OperationOutput, WorkflowStatus
from .actions import SAMPLE_SIZE, ActionResult, ReasonForm
from .workflow_actions import WorkflowAction
from .workflow_list import LIST_COLUMNS


class RetryForm(ReasonForm):
    """This form holds the options of a retry."""

    new_keys = forms.BooleanField(
        required=False,
        label="Use new idempotency keys",
        help_text="Use this if a service answers a repeated key with the same error as before.",
    )


class Retry(WorkflowAction):
    """This action retries workflows, after showing which steps and relatives will run again."""

    name, label, codename = "retry", "Retry", "retry_workflow"
    effect = "A workflow continues from its failure under the same id, and keeps what succeeded."
    exclusion = (
        "Only a failed, blocked or crashed workflow that was not compensated can be retried."
    )
    form_class = RetryForm
    preview_template = "admin/dbos_django/previews/retry.html"

    @classmethod
    def applies(cls, obj: WorkflowStatus) -> bool:
        return stuck.is_retryable(obj)

    def preview(self, data: dict[str, Any]) -> dict[str, Any]:
        plan = retrying.preview(self.ids)
        visible = self.admin.get_queryset(self.request).only(*LIST_COLUMNS)
        failed = [(id, step) for id, trace in plan.traces.items() for step in trace["steps"]]
        steps = OperationOutput.objects.filter(
            pk__in=failed[:SAMPLE_SIZE], workflow_uuid__in=visible.values("pk")
        )
        relatives = {
            "Ancestors that failed because of it, retried too": plan.ancestors,
            "Descendants that are needed, retried too": plan.descendants,
            "Waited for, but outside the tree and not retried": plan.outsiders,
        }
        return {
            "failed": len(failed),
            "steps": steps.values("workflow_uuid", "function_id", "function_name"),
            "unnamed": max(len(failed) - SAMPLE_SIZE, 0),
            "superseded": sum(len(trace["reactions"]) for trace in plan.traces.values()),
            "blocked": any(plan.members[id].blocked for id in plan.traces),
            # ``was_forked_from`` marks the originals that have a fork, not the forks.
            "forked": WorkflowStatus.objects.filter(pk__in=plan.ids, was_forked_from=True).count(),
            "relatives": [
                (
                    title,
                    len(ids),
                    visible.filter(pk__in=list(ids)[:SAMPLE_SIZE]).order_by("position"),
                )
                for title, ids in relatives.items()
                if ids
            ],
        }

    def apply(self, data: dict[str, Any]) -> ActionResult:
        retried = retrying.retry_and_list(self.ids, new_keys=data["new_keys"])
        note, asked = ", with new idempotency keys" * data["new_keys"], set(self.ids)
        result = self.result("Retried", [id for id in retried if id in asked], note)
        if relatives := [id for id in retried if id not in asked]:
            result.message += f" {counted(len(relatives), 'related workflow')} went on too."
            result.log_entries |= dict.fromkeys(relatives, f"Retried along with a relative{note}.")
        return result
