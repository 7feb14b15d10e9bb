"""Defines the actions that fork and rewind workflows.

Both run a workflow again from a restart point, and preview which steps are reused and which run
again.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar

from django import forms
from django.db.models import Q

from .. import arguments
from ..errors import InvalidArgument, WrongState
from ..features.fork import forking, previews, rewinding
from ..features.fork.restart_points import FromStep, Landmark, RerunOptions
from ..inspection.stuck import is_blocked
from ..models import OperationOutput, WorkflowStatus
from ..status import LIVE
from . import payloads
from .actions import SAMPLE_SIZE, ActionResult, ReasonForm
from .workflow_actions import MoveForm, WorkflowAction

#: How many steps the preview names on each side of the restart point.
_STEPS_SHOWN = 12


class RestartForm(MoveForm):
    """This form holds the options that forks and rewinds share."""

    from_step = forms.CharField(
        required=False,
        label="From step",
        max_length=arguments.MAX_NAME_LENGTH,
        help_text="A number, a name or “last step”. Empty: where it went wrong, or the last step.",
    )
    version = forms.CharField(required=False, help_text="Leave empty to keep the current version.")
    keep_keys = forms.BooleanField(
        required=False,
        label="Keep the idempotency keys",
        help_text="A service that has seen a step's key then answers as it did before.",
    )
    field_order = ["from_step"]

    def clean_from_step(self) -> FromStep | None:
        text = self.cleaned_data["from_step"]
        try:
            if re.fullmatch(r"-?\d+", text):
                return arguments.integer(int(text), "from_step", 1)
        except InvalidArgument as error:
            raise forms.ValidationError(str(error)) from error
        return next((mark for mark in Landmark if mark.value == text.lower()), text or None)


class ForkForm(RestartForm):
    """This form also lets the user choose the id of a single fork."""

    new_id = forms.CharField(required=False, help_text="Leave empty to generate an id.")


class RewindForm(RestartForm):
    """This form also remembers how much repeated work the user was warned about."""

    #: How many finished steps and children the page said would be repeated.
    repeats = forms.IntegerField(required=False, widget=forms.HiddenInput)


@dataclass
class StepList:
    """This holds the steps before or after a restart point: their count, and the nearest few."""

    total: int
    nearest: list[dict[str, Any]]

    @property
    def unnamed(self) -> int:
        return self.total - len(self.nearest)


def _points(rows: list[WorkflowStatus], from_step: FromStep | None) -> list[int]:
    """Returns each workflow's restart point for the form's "From step", which may be empty."""
    if from_step is None:
        return previews.suggest_points(rows)
    return previews.resolve_points(rows, from_step)


class RestartAction(WorkflowAction):
    """This is the base class of the fork and rewind actions."""

    form_class: ClassVar[type[ReasonForm]] = RestartForm
    preview_template = "admin/dbos_django/previews/restart.html"
    preview_uses_form = True

    def initial(self) -> dict[str, Any]:
        return {"from_step": self.request.GET.get("from_step")}

    def preview(self, data: dict[str, Any]) -> dict[str, Any]:
        if "from_step" not in data:
            return {}
        rows = self.targets[:SAMPLE_SIZE]
        points = _points(rows, data["from_step"])
        if len(self.targets) == 1:
            return self._preview_one(rows[0], points[0])
        at_point = Q(pk__in=[(row.pk, point) for row, point in zip(rows, points, strict=True)])
        names = dict(
            OperationOutput.objects.filter(at_point).values_list("workflow_uuid", "function_name")
        )
        return {
            "restarts": [
                {"row": row, "point": point, "reused": point - 1, "name": names.get(row.pk, "")}
                for row, point in zip(rows, points, strict=True)
            ]
        }

    def _preview_one(self, row: WorkflowStatus, point: int) -> dict[str, Any]:
        steps = OperationOutput.objects.filter(workflow_uuid=row.pk)
        named = steps.exclude(superseded=True).values(
            "function_id", "function_name", failed=Q(error__isnull=False)
        )
        before, after = named.filter(function_id__lt=point), named.filter(function_id__gte=point)
        return {
            "row": row,
            "point": point,
            "reused": StepList(before.count(), [*map(dict, before.reverse()[:_STEPS_SHOWN])][::-1]),
            "again": StepList(after.count(), [*map(dict, after[:_STEPS_SHOWN])]),
            "compensations": payloads.compensations([row.pk], None if row.undo_id else point),
            "undone_from": previews.latest_allowed_points([row]).get(row.pk),
        }

    def ids_by_point(self, data: dict[str, Any]) -> dict[int, list[str]]:
        """Groups the workflows' ids by their restart points."""
        ids_by_point = defaultdict(list)
        for id, point in zip(self.ids, _points(self.targets, data["from_step"]), strict=True):
            ids_by_point[point].append(id)
        return ids_by_point

    def options(self, data: dict[str, Any]) -> RerunOptions:
        return {
            "queue": data["queue"] or None,
            "partition": data["partition"] or None,
            "version": data["version"] or None,
            "keep_keys": data["keep_keys"],
        }


class Fork(RestartAction):
    """This action starts a copy of each workflow."""

    name, label, codename = "fork", "Fork", "fork_workflow"
    effect = "A new workflow reuses the earlier steps and runs the rest. The original stays."

    def form(self, data: Any = None, initial: Any = None) -> ReasonForm:
        return (ForkForm if len(self.ids) == 1 else RestartForm)(data, initial=initial)

    def preview(self, data: dict[str, Any]) -> dict[str, Any]:
        return super().preview(data) | {
            "live": sum(r.status in LIVE and not is_blocked(r) for r in self.targets),
            # ``was_forked_from`` marks the originals that have a fork, not the forks.
            "forked": sum(row.was_forked_from for row in self.targets),
        }

    def apply(self, data: dict[str, Any]) -> ActionResult:
        new_ids, result = [data["new_id"]] if data.get("new_id") else None, self.result("Forked")
        for point, ids in self.ids_by_point(data).items():
            forks = forking.fork_many(ids, point, new_ids, **self.options(data))
            for id, fork in zip(ids, forks, strict=True):
                result.log_entries[id] = f"Forked from step {point} as “{fork.id}”."
            if len(self.ids) == 1:
                result.url = self.admin.url("change", forks[0].id)
        return result


class Rewind(RestartAction):
    """This action runs each workflow again under its own id."""

    name, label, codename = "rewind", "Rewind", "rewind_workflow"
    effect = "A workflow runs again under its own id. The steps that run again lose their history."
    exclusion = "Only a workflow that has ended can be rewound. Cancel it first, or fork it."
    dangerous = True
    form_class = RewindForm

    @classmethod
    def applies(cls, obj: WorkflowStatus) -> bool:
        return obj.status not in LIVE

    def initial(self) -> dict[str, Any]:
        return super().initial() | {"repeats": 0}

    def _repeated(self, from_step: FromStep | None) -> previews.RepeatedWork:
        return previews.repeated_work(self.ids, _points(self.targets, from_step))

    def preview(self, data: dict[str, Any]) -> dict[str, Any]:
        if not (preview := super().preview(data)):
            return preview
        count, warning = self._repeated(data["from_step"])
        return preview | {"repeats": warning, "hidden_values": [("repeats", count)]}

    def _preview_one(self, row: WorkflowStatus, point: int) -> dict[str, Any]:
        ids = previews.children_to_cancel(row.pk, point)
        return super()._preview_one(row, point) | {
            "cancelled": ids,
            "cancelled_compensations": payloads.compensations(ids),
        }

    def apply(self, data: dict[str, Any]) -> ActionResult:
        # The step may have been changed in the form since the warning was shown.
        shown = data["repeats"]
        if shown is not None and self._repeated(data["from_step"]).total > shown:
            raise WrongState("This repeats more than you were shown. Look again, then confirm.")
        result = self.result("Rewound")
        for point, ids in self.ids_by_point(data).items():
            rewinding.rewind_many(ids, point, **self.options(data))
            result.log_entries |= dict.fromkeys(ids, f"Rewound to step {point}.")
        return result
