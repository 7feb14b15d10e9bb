"""Defines the actions that pause and resume queues and change their limits."""

from functools import cached_property
from typing import Any

from django import forms
from django.utils.translation import gettext, ngettext_lazy
from django.utils.translation import gettext_lazy as _

from ..features.queues import run_time
from ..models import QueueState
from .actions import Action, ActionResult, Data, PauseAction, Phrase, ReasonForm, ResumeAction
from .plans import Plan

LIMIT_LABELS = {
    "concurrency": _("Concurrency"),
    "worker_concurrency": _("Worker concurrency"),
    "rate_limit": _("Rate"),
    "partition_concurrency": _("Partition concurrency"),
    "partition_rate_limit": _("Partition rate"),
}


def _as_form_text(limit: int | tuple[int, float] | None) -> str:
    return f"{limit[0]}/{limit[1]:.15g}" if isinstance(limit, tuple) else str(limit or "")


class Pause(PauseAction):
    """This action pauses queues."""

    codename, call = "pause_queue", run_time.pause
    menu_label = _("Pause selected queues")
    question = Phrase(
        _("Pause the queue “%(id)s”?"),
        ngettext_lazy("Pause %(count)s queue?", "Pause %(count)s queues?", "n"),
    )
    done = Phrase(
        _("Paused the queue “%(id)s”."),
        ngettext_lazy("Paused %(count)s queue.", "Paused %(count)s queues.", "n"),
    )
    effect = _(
        "Workers stop claiming from the queue. Running workflows continue until they end or wait."
    )


class Resume(ResumeAction):
    """This action resumes paused queues."""

    codename, call = "pause_queue", run_time.resume
    menu_label = _("Resume selected queues")
    question = Phrase(
        _("Resume the queue “%(id)s”?"),
        ngettext_lazy("Resume %(count)s queue?", "Resume %(count)s queues?", "n"),
    )
    done = Phrase(
        _("Resumed the queue “%(id)s”."),
        ngettext_lazy("Resumed %(count)s queue.", "Resumed %(count)s queues.", "n"),
    )
    effect = _("Workers claim from the queue again, within its limits.")


class RateField(forms.RegexField):
    """This field takes a rate limit written as starts/seconds."""

    def __init__(self, key: str) -> None:
        super().__init__(
            r"^\d{1,9} */ *\d{1,9}(\.\d{1,3})?$",
            required=False,
            strip=True,
            show_hidden_initial=True,
            label=LIMIT_LABELS[key],
            help_text=_("Starts/seconds, such as 100/60."),
            error_messages={"invalid": _("Write it as starts/seconds, such as 100/60.")},
        )

    def clean(self, value: Any) -> tuple[int, float] | None:
        count, _slash, period = super().clean(value).partition("/")
        if not count:
            return None
        if not int(count) or not float(period):
            raise forms.ValidationError(
                gettext("Both numbers must be above zero. To stop all starts, pause the queue.")
            )
        return int(count), float(period)


def _count_field(key: str) -> forms.IntegerField:
    return forms.IntegerField(
        required=False, min_value=1, show_hidden_initial=True, label=LIMIT_LABELS[key]
    )


class LimitsForm(ReasonForm):
    """This form has a field for each limit of a queue.

    Each also carries the value that the page first showed. So ``changed_data`` is what this user
    has touched, whatever somebody else has changed meanwhile.
    """

    concurrency = _count_field("concurrency")
    worker_concurrency = _count_field("worker_concurrency")
    rate_limit = RateField("rate_limit")
    partition_concurrency = _count_field("partition_concurrency")
    partition_rate_limit = RateField("partition_rate_limit")


class ChangeLimits(Action[QueueState]):
    """This action overrides the limits that the code declares."""

    name, codename = "limits", "change_queue"
    label, yes = _("Change limits"), _("Yes, change limits")
    menu_label = _("Change the limits of selected queues")
    question = Phrase(
        _("Change the limits of the queue “%(id)s”?"),
        ngettext_lazy(
            "Change the limits of %(count)s queue?", "Change the limits of %(count)s queues?", "n"
        ),
    )
    done = Phrase(
        _("Changed the limits of the queue “%(id)s”."),
        ngettext_lazy(
            "Changed the limits of %(count)s queue.", "Changed the limits of %(count)s queues.", "n"
        ),
    )
    effect = _(
        "Only the limits that you edit change. They stay in force across restarts and deploys."
    )
    form_class = LimitsForm

    @cached_property
    def common_limits(self) -> dict[str, str]:
        """The limits that have the same value on all the chosen queues."""
        ids = set(self.ids)
        known = [queue for queue in run_time.list() if queue.name in ids]
        values = {key: {_as_form_text(getattr(q, key)) for q in known} for key in LIMIT_LABELS}
        return {key: "".join(found) for key, found in values.items() if len(found) <= 1}

    def initial(self) -> Data:
        return self.common_limits

    def form(self, data: Any = None, initial: Any = None) -> ReasonForm:
        form = super().form(data, initial)
        for key in LIMIT_LABELS:
            empty = _("No limit") if key in self.common_limits else _("Each keeps its own")
            form.fields[key].widget.attrs["placeholder"] = empty
        return form

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        posted, entries = self.request.POST, {}
        touched = [k for k in self.form(posted).changed_data if k in LIMIT_LABELS and k in posted]
        for queue in map(run_time.get, self.ids):
            # Override only the limits that differ, so that the others still follow the code.
            changes: Any = {key: data[key] for key in touched if data[key] != getattr(queue, key)}
            if changes:
                run_time.update(queue.name, **changes)
                summary = ", ".join(
                    f"{key} to {_as_form_text(v) or 'none'}" for key, v in changes.items()
                )
                entries[queue.name] = f"Set {summary}."
        message = self.done.about(list(entries)) if entries else gettext("No limit was changed.")
        return ActionResult(message, entries)


class ResetLimits(Action[QueueState]):
    """This action removes the overrides, so that the declared limits apply again."""

    name, codename = "reset", "change_queue"
    label, yes = _("Reset limits"), _("Yes, reset limits")
    menu_label = _("Reset the limits of selected queues")
    question = Phrase(
        _("Reset the limits of the queue “%(id)s”?"),
        ngettext_lazy(
            "Reset the limits of %(count)s queue?", "Reset the limits of %(count)s queues?", "n"
        ),
    )
    done = Phrase(
        _("Reset the limits of the queue “%(id)s”."),
        ngettext_lazy(
            "Reset the limits of %(count)s queue.", "Reset the limits of %(count)s queues.", "n"
        ),
    )
    effect = _("The limits in the code apply again.")
    exclusion = _("Only a declared queue whose limits have been changed can be reset.")

    @classmethod
    def applies(cls, obj: QueueState) -> bool:
        return obj.declared is not None and bool(obj.overrides)

    def plan(self, data: Data) -> Plan:
        return Plan(terms={queue.name: queue.overrides for queue in self.targets})

    def apply(self, plan: Plan, data: Data) -> ActionResult:
        for name in self.ids:
            run_time.reset(name)
        return self.result("Reset the limits.")
