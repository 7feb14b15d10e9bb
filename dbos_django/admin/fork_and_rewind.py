"""Forking and rewinding, with a preview of what is reused and what runs again."""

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
from .actions import SAMPLE, ActionResult, ReasonForm
from .workflow_actions import MoveForm, WorkflowAction

#: How many steps the preview names on each side of the cut.
_NEAR = 12


class RerunForm(MoveForm):
    from_step = forms.CharField(
        required=False,
        label="From step",
        max_length=arguments.MAX_NAME_LENGTH,
        help_text="A number, a name or “last step”. Empty: where it went wrong, or the last step.",
    )
    version = forms.CharField(required=False, help_text="Empty keeps the version that it has.")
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


class ForkForm(RerunForm):
    new_id = forms.CharField(required=False, help_text="Empty makes one up.")


class RewindForm(RerunForm):
    #: How many finished steps and children the page said would be repeated.
    repeats = forms.IntegerField(required=False, widget=forms.HiddenInput)


@dataclass
class Side:
    """The steps on one side of the cut."""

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


class Rerun(WorkflowAction):
    form_class: ClassVar[type[ReasonForm]] = RerunForm
    preview_template = "admin/dbos_django/previews/rerun.html"
    previews_form = True

    def initial(self) -> dict[str, Any]:
        return {"from_step": self.request.GET.get("from_step")}

    def preview(self, data: dict[str, Any]) -> dict[str, Any]:
        if "from_step" not in data:
            return {}
        rows = self.targets[:SAMPLE]
        points = _points(rows, data["from_step"])
        if len(self.targets) == 1:
            return self._plan(rows[0], points[0])
        at_cut = Q(pk__in=[(row.pk, point) for row, point in zip(rows, points, strict=True)])
        names = dict(
            OperationOutput.objects.filter(at_cut).values_list("workflow_uuid", "function_name")
        )
        return {
            "cuts": [
                {"row": row, "point": point, "reused": point - 1, "name": names.get(row.pk, "")}
                for row, point in zip(rows, points, strict=True)
            ]
        }

    def _plan(self, row: WorkflowStatus, point: int) -> dict[str, Any]:
        steps = OperationOutput.objects.filter(workflow_uuid=row.pk)
        named = steps.exclude(superseded=True).values(
            "function_id", "function_name", failed=Q(error__isnull=False)
        )
        before, after = named.filter(function_id__lt=point), named.filter(function_id__gte=point)
        return {
            "row": row,
            "point": point,
            "reused": Side(before.count(), [*map(dict, before.reverse()[:_NEAR])][::-1]),
            "again": Side(after.count(), [*map(dict, after[:_NEAR])]),
            "compensations": payloads.compensations([row.pk], None if row.undo_id else point),
            "undone_from": previews.latest_allowed_points([row]).get(row.pk),
        }

    def groups(self, data: dict[str, Any]) -> dict[int, list[str]]:
        """The ids to run again from each step."""
        groups = defaultdict(list)
        for id, point in zip(self.ids, _points(self.targets, data["from_step"]), strict=True):
            groups[point].append(id)
        return groups

    def options(self, data: dict[str, Any]) -> RerunOptions:
        return {
            "queue": data["queue"] or None,
            "partition": data["partition"] or None,
            "version": data["version"] or None,
            "keep_keys": data["keep_keys"],
        }


class Fork(Rerun):
    name, label, codename = "fork", "Fork", "fork_workflow"
    effect = "A new workflow reuses the earlier steps and runs the rest. The original stays."

    def form(self, data: Any = None, initial: Any = None) -> ReasonForm:
        return (ForkForm if len(self.ids) == 1 else RerunForm)(data, initial=initial)

    def preview(self, data: dict[str, Any]) -> dict[str, Any]:
        return super().preview(data) | {
            "live": sum(r.status in LIVE and not is_blocked(r) for r in self.targets),
            "forked": sum(row.was_forked_from for row in self.targets),
        }

    def apply(self, data: dict[str, Any]) -> ActionResult:
        new_ids, done = [data["new_id"]] if data.get("new_id") else None, self.done("Forked")
        for point, ids in self.groups(data).items():
            forks = forking.fork_many(ids, point, new_ids, **self.options(data))
            for id, fork in zip(ids, forks, strict=True):
                done.entries[id] = f"Forked from step {point} as “{fork.id}”."
            if len(self.ids) == 1:
                done.url = self.admin.url("change", forks[0].id)
        return done


class Rewind(Rerun):
    name, label, codename = "rewind", "Rewind", "rewind_workflow"
    effect = "A workflow runs again under its own id. The steps that run again lose their history."
    exclusion = "Only one that has ended can be rewound. Cancel it first, or fork it."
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
        return preview | {"repeats": warning, "carried": [("repeats", count)]}

    def _plan(self, row: WorkflowStatus, point: int) -> dict[str, Any]:
        ids = previews.children_to_cancel(row.pk, point)
        return super()._plan(row, point) | {
            "cancelled": ids,
            "cancelled_compensations": payloads.compensations(ids),
        }

    def apply(self, data: dict[str, Any]) -> ActionResult:
        # The step may have been changed in the form since the warning was shown.
        shown = data["repeats"]
        if shown is not None and self._repeated(data["from_step"]).total > shown:
            raise WrongState("This repeats more than you were shown. Look again, then confirm.")
        done = self.done("Rewound")
        for point, ids in self.groups(data).items():
            rewinding.rewind_many(ids, point, **self.options(data))
            done.entries |= dict.fromkeys(ids, f"Rewound to step {point}.")
        return done
