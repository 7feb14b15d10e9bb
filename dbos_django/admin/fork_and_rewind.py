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
from django.utils.translation import gettext, ngettext_lazy
from django.utils.translation import gettext_lazy as _

from .. import arguments
from ..errors import InvalidArgument
from ..features.fork import forking, previews, rewinding
from ..features.fork.restart_points import FromStep, Landmark, RerunOptions
from ..inspection.stuck import is_blocked
from ..models import OperationOutput, WorkflowStatus
from ..status import LIVE
from . import payloads
from .actions import SAMPLE_SIZE, ActionResult, Data, Phrase, ReasonForm
from .once import LookAgain
from .plans import Plan
from .workflow_actions import MoveForm, RerunAction

#: How many steps the preview names on each side of the restart point.
_STEPS_SHOWN = 12


class RestartForm(MoveForm):
    """This form holds the options that forks and rewinds share."""

    from_step = forms.CharField(
        required=False,
        label=_("From step"),
        max_length=arguments.MAX_NAME_LENGTH,
        # Translators: The user has to type "last step" in English.
        help_text=_(
            "A number, a name or “last step”. Empty: where it went wrong, or the last step."
        ),
    )
    version = forms.CharField(
        required=False, label=_("Version"), help_text=_("Leave empty to keep the current version.")
    )
    keep_keys = forms.BooleanField(
        required=False,
        label=_("Keep the idempotency keys"),
        help_text=_("A service that has seen a step's key then answers as it did before."),
    )
    repeat_work = forms.BooleanField(
        required=False,
        label=_("Repeat the work that has succeeded"),
        help_text=_("A payment is then made again, and a mail is sent again."),
    )
    field_order = ["from_step", "repeat_work"]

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

    new_id = forms.CharField(
        required=False, label=_("New id"), help_text=_("Leave empty to generate an id.")
    )


@dataclass
class StepList:
    """This holds the steps before or after a restart point: their count, and the nearest few."""

    total: int
    nearest: list[dict[str, Any]]

    @property
    def unnamed(self) -> int:
        return self.total - len(self.nearest)


class RestartAction(RerunAction):
    """This is the base class of the fork and rewind actions. A plan's terms are restart points."""

    form_class: ClassVar[type[ReasonForm]] = RestartForm
    plan_fields = ("from_step", "include_forked")
    consent_fields = ("repeat_work",)
    preview_template = "admin/dbos_django/previews/restart.html"

    def initial(self) -> Data:
        return {"from_step": self.request.GET.get("from_step")}

    def needless_fields(self, plan: Plan) -> set[str]:
        return super().needless_fields(plan) | (set() if _repeats(plan) else {"repeat_work"})

    def plan(self, data: Data) -> Plan:
        self.leave_out_forked(data)
        points = self._points(data["from_step"])
        if len(points) > 1:
            replaced = {row.id for row in previews.trees_started_from(points)}
            reason = _("An ancestor that you also chose starts the same work anew.")
            self.leave_out(lambda row: row.pk in replaced, reason)
            points = {id: points[id] for id in self.ids}
        repeated = previews.repeated_work(list(points), list(points.values()))
        return Plan(
            terms=points,
            amounts={
                "repeated_steps": repeated.steps,
                "repeated_children": repeated.children,
                "forked": sum(map(self.has_fork, self.targets)),
            },
            details={"repeated": repeated},
        )

    def _points(self, from_step: FromStep | None) -> dict[str, int]:
        """Returns each target's restart point for the form's "From step", which may be empty."""
        if from_step is None:
            points = previews.suggest_points(self.targets)
        else:
            points = previews.resolve_points(self.targets, from_step)
        return dict(zip(self.ids, points, strict=True))

    def preview(self, plan: Plan) -> Data:
        rows, shared = self.targets[:SAMPLE_SIZE], super().preview(plan)
        if len(self.targets) == 1:
            return shared | self._preview_one(rows[0], plan.terms[rows[0].pk])
        points = [(row.pk, plan.terms[row.pk]) for row in rows]
        at_points = OperationOutput.objects.filter(pk__in=points)
        names = dict(at_points.values_list("workflow_uuid", "function_name"))
        return shared | {
            "restarts": [
                {"row": row, "point": point, "reused": point - 1, "name": names.get(id, "")}
                for row, (id, point) in zip(rows, points, strict=True)
            ]
        }

    def _preview_one(self, row: WorkflowStatus, point: int) -> Data:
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
            "registered": payloads.compensations([row.pk], None if row.undo_id else point),
            "undone_from": previews.latest_allowed_points([row]).get(row.pk),
        }

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        if _repeats(plan) and not data["repeat_work"]:
            raise LookAgain(
                gettext(
                    "Nothing was changed, because this repeats work that has succeeded. To go "
                    "ahead, tick the box that says so."
                )
            )
        ids_by_point = defaultdict(list)
        for id, point in plan.terms.items():
            ids_by_point[point].append(id)
        options: RerunOptions = {
            "queue": data["queue"] or None,
            "partition": data["partition"] or None,
            "version": data["version"] or None,
            "keep_keys": data["keep_keys"],
        }
        return self.restart(plan, ids_by_point, options, data)

    def restart(
        self, plan: Plan, ids_by_point: dict[int, list[str]], options: RerunOptions, data: Data
    ) -> ActionResult:
        raise NotImplementedError


def _repeats(plan: Plan) -> bool:
    return bool(plan.amounts.get("repeated_steps") or plan.amounts.get("repeated_children"))


class Fork(RestartAction):
    """This action starts a copy of each workflow."""

    name, codename = "fork", "fork_workflow"
    label, menu_label, yes = _("Fork"), _("Fork selected workflows"), _("Yes, fork")
    question = Phrase(
        _("Fork the workflow “%(id)s”?"),
        ngettext_lazy("Fork %(count)s workflow?", "Fork %(count)s workflows?", "n"),
    )
    done = Phrase(
        _("Forked the workflow “%(id)s”."),
        ngettext_lazy("Forked %(count)s workflow.", "Forked %(count)s workflows.", "n"),
    )
    effect = _("A new workflow reuses the earlier steps and runs the rest. The original stays.")
    exclusion = _("A workflow that has been redacted cannot run again.")

    @classmethod
    def applies(cls, obj: WorkflowStatus) -> bool:
        return obj.redacted_at is None

    def asks_about_forked(self) -> bool:
        """A second fork of even a single workflow is most often a mistake."""
        return True

    def form(self, data: Any = None, initial: Any = None) -> ReasonForm:
        return (ForkForm if len(self.chosen) == 1 else RestartForm)(data, initial=initial)

    def plan(self, data: Data) -> Plan:
        plan = super().plan(data)
        blocked = sum(map(is_blocked, self.targets))
        live = sum(row.status in LIVE for row in self.targets) - blocked
        plan.amounts |= {"live": live, "blocked": blocked}
        return plan

    def restart(
        self, plan: Plan, ids_by_point: dict[int, list[str]], options: RerunOptions, data: Data
    ) -> ActionResult:
        new_ids, result = [data["new_id"]] if data.get("new_id") else None, self.result("")
        for point, ids in ids_by_point.items():
            forks = forking.fork_many(ids, point, new_ids, **options)
            for id, fork in zip(ids, forks, strict=True):
                result.log_entries[id] = f"Forked from step {point} as “{fork.id}”."
            if len(self.targets) == 1:
                result.url = self.admin.url("change", forks[0].id)
        return result


class Rewind(RestartAction):
    """This action runs each workflow again under its own id."""

    name, codename = "rewind", "rewind_workflow"
    label, menu_label, yes = _("Rewind"), _("Rewind selected workflows"), _("Yes, rewind")
    question = Phrase(
        _("Rewind the workflow “%(id)s”?"),
        ngettext_lazy("Rewind %(count)s workflow?", "Rewind %(count)s workflows?", "n"),
    )
    done = Phrase(
        _("Rewound the workflow “%(id)s”."),
        ngettext_lazy("Rewound %(count)s workflow.", "Rewound %(count)s workflows.", "n"),
    )
    effect = _(
        "A workflow runs again under its own id. The steps that run again lose their history."
    )
    exclusion = _(
        "Only a workflow that has ended can be rewound. Cancel it first, or fork it. One that has "
        "been redacted cannot run again."
    )
    dangerous = True

    @classmethod
    def applies(cls, obj: WorkflowStatus) -> bool:
        return obj.status not in LIVE and obj.redacted_at is None

    def plan(self, data: Data) -> Plan:
        plan = super().plan(data)
        plan.relatives = [row.id for row in previews.trees_started_from(plan.terms) if row.live]
        compensations = payloads.compensations(plan.relatives)
        plan.amounts["to_run"] = compensations.total
        plan.details |= {
            "compensations": compensations,
            "relatives": self.relatives_card(_("Live descendants, cancelled"), plan.relatives),
        }
        return plan

    def restart(
        self, plan: Plan, ids_by_point: dict[int, list[str]], options: RerunOptions, data: Data
    ) -> ActionResult:
        result = self.result("")
        for point, ids in ids_by_point.items():
            rewinding.rewind_many(ids, point, **options)
            result.log_entries |= dict.fromkeys(ids, f"Rewound to step {point}.")
        return self.with_relatives(result, plan.relatives, "Cancelled by an ancestor's rewind.")
