"""Defines the action that retries workflows."""

from django import forms
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from ..features.retry import retrying
from ..inspection import stuck
from ..models import OperationOutput, WorkflowStatus
from .actions import SAMPLE_SIZE, ActionResult, Data, Phrase
from .plans import Plan
from .workflow_actions import RerunAction, RerunForm


class RetryForm(RerunForm):
    """This form holds the options of a retry."""

    new_keys = forms.BooleanField(
        required=False,
        label=_("Use new idempotency keys"),
        help_text=_("Use this if a service answers a repeated key with the same error as before."),
    )


class Retry(RerunAction):
    """This action retries workflows, after showing which steps and relatives will run again."""

    name, codename = "retry", "retry_workflow"
    label, menu_label, yes = _("Retry"), _("Retry selected workflows"), _("Yes, retry")
    question = Phrase(
        _("Retry the workflow “%(id)s”?"),
        ngettext_lazy("Retry %(count)s workflow?", "Retry %(count)s workflows?", "n"),
    )
    done = Phrase(
        _("Retried the workflow “%(id)s”."),
        ngettext_lazy("Retried %(count)s workflow.", "Retried %(count)s workflows.", "n"),
    )
    effect = _("A workflow continues from its failure under the same id, and keeps what succeeded.")
    exclusion = _(
        "Only a failed, blocked or crashed workflow that was not compensated can be retried. "
        "One that has been redacted cannot run again."
    )
    form_class = RetryForm
    preview_template = "admin/dbos_django/previews/retry.html"

    @classmethod
    def applies(cls, obj: WorkflowStatus) -> bool:
        return stuck.is_retryable(obj)

    def plan(self, data: Data) -> Plan:
        self.leave_out_forked(data)
        retry = retrying.preview(self.ids)
        forked = WorkflowStatus.objects.filter(pk__in=retry.ids, was_forked_from=True)
        return Plan(
            terms={id: trace["steps"] for id, trace in retry.traces.items()},
            relatives=self.others(retry.ids),
            amounts={
                "failed": sum(len(trace["steps"]) for trace in retry.traces.values()),
                "forked": forked.count(),
            },
            details={"retry": retry},
        )

    def preview(self, plan: Plan) -> Data:
        retry: retrying.RetryPlan = plan.details["retry"]
        failed = [(id, step) for id, trace in retry.traces.items() for step in trace["steps"]]
        steps = OperationOutput.objects.filter(pk__in=failed[:SAMPLE_SIZE])
        relatives = [
            (_("Ancestors that failed because of it, retried too"), retry.ancestors),
            (_("Descendants that are needed, retried too"), retry.descendants),
            (_("Waited for, but outside the tree and not retried"), retry.outsiders),
        ]
        return plan.amounts | {
            "steps": steps.values("workflow_uuid", "function_id", "function_name"),
            "unnamed": max(len(failed) - SAMPLE_SIZE, 0),
            "superseded": sum(len(trace["reactions"]) for trace in retry.traces.values()),
            "blocked": any(retry.members[id].blocked for id in retry.traces),
            "relatives": [
                card for title, ids in relatives for card in self.relatives_card(title, list(ids))
            ],
        }

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        retried = retrying.retry_and_list(self.ids, new_keys=data["new_keys"])
        note = ", with new idempotency keys" * data["new_keys"]
        return self.with_relatives(
            self.result(f"Retried{note}."),
            self.others(retried),
            f"Retried along with a relative{note}.",
        )
