"""Defines the forms for a schedule's timing and for its other options.

Each field also carries the value that the page first showed. So ``changed_data`` is what this user
has touched, whatever somebody else has changed meanwhile.
"""

from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from django import forms
from django.conf import settings
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..cron import Timing
from ..errors import InvalidArgument
from ..features.queues import run_time
from ..features.schedules import timings
from ..models import Schedule
from .actions import Data
from .filters import DateTimeLocalInput

_UNITS = {"86400": _("Days"), "3600": _("Hours"), "60": _("Minutes"), "1": _("Seconds")}
#: The fields that each kind of rule needs.
_RULE_FIELDS = {"cron": ("cron",), "every": ("every", "unit"), "at": ("at",)}


@cache
def _zones() -> frozenset[str]:
    return frozenset(available_timezones() - {"localtime", "Factory"})


def track_changes(form: forms.Form) -> None:
    for field in form.fields.values():
        field.show_hidden_initial = True


class WallTimeField(forms.DateTimeField):
    """This field takes a time on the clocks of a zone that the form supplies later.

    Its value is naive, unless the text has an offset. Django's would be in the user's own zone.
    """

    widget = DateTimeLocalInput(format="%Y-%m-%dT%H:%M:%S")
    default_error_messages = {"invalid": _("Enter a date and a time, such as 2030-12-31 09:00.")}

    def to_python(self, value: Any) -> datetime | None:
        # Django gives the active zone to a time that has none, so this marks such a time.
        with timezone.override(marker := timezone.get_fixed_timezone(0)):
            found = super().to_python(value)
        return found.replace(tzinfo=None) if found and found.tzinfo is marker else found


def _in_zone(wall: datetime, zone: str) -> datetime:
    """Returns the one moment at which the zone's clocks show this time."""
    if wall.tzinfo is not None:
        return wall
    first, second = (wall.replace(tzinfo=ZoneInfo(zone), fold=fold) for fold in (0, 1))
    if first.utcoffset() == second.utcoffset():
        return first
    if first.astimezone(UTC) < second.astimezone(UTC):
        message = _("%(time)s occurs twice in %(zone)s, because the clocks go back.")
    else:
        message = _("%(time)s does not exist in %(zone)s, because the clocks go forward.")
    advice = _("Choose another time, or the time zone UTC.")
    raise forms.ValidationError(f"{message % {'time': wall, 'zone': zone}} {advice}")


def _values_of(timing: Timing) -> Data:
    """Returns a timing as values for the form's fields."""
    values: Data = {"timezone": timing.timezone, "unit": "60"}
    for name in ("at", "start", "end"):
        moment = timing.local(getattr(timing, name))
        values[name] = moment and moment.replace(tzinfo=None)
    if timing.every:
        seconds = int(timing.every.total_seconds())
        unit = next(unit for unit in _UNITS if seconds % int(unit) == 0)
        return values | {"kind": "every", "every": seconds // int(unit), "unit": unit}
    return values | ({"kind": "at"} if values["at"] else {"kind": "cron", "cron": timing.rule})


class TimingForm(forms.Form):
    """This form takes a schedule's timing. ``current`` is the one in force, if there is one."""

    kind = forms.ChoiceField(
        label=_("Runs"),
        choices=[
            ("cron", _("By a cron expression")),
            ("every", _("At an interval")),
            ("at", _("Once")),
        ],
    )
    cron = forms.CharField(
        required=False,
        label=_("Expression"),
        help_text=_("Minute, hour, day, month, weekday, such as 30 9 * * MON-FRI."),
    )
    every = forms.IntegerField(
        required=False,
        min_value=1,
        max_value=10**8,
        label=_("Every"),
        help_text=_("Counted from the start, if there is one."),
    )
    unit = forms.ChoiceField(required=False, label=_("Unit"), choices=list(_UNITS.items()))
    at = WallTimeField(required=False, label=_("Time"))
    timezone = forms.ChoiceField(label=_("Time zone"), help_text=_("All these times are in it."))
    start = WallTimeField(required=False, label=_("Start"), help_text=_("Optional."))
    end = WallTimeField(required=False, label=_("End"), help_text=_("Optional. Not included."))

    def __init__(self, data: Any, current: Timing | None) -> None:
        initial = _values_of(current or Timing("", settings.TIME_ZONE))
        super().__init__(data, initial=initial)
        self._current = current
        zone: Any = self.fields["timezone"]
        zone.choices = [(name, name) for name in sorted({*_zones(), initial["timezone"]})]
        for name in ("at", "start", "end"):
            if initial[name] and initial[name].second:  # Otherwise nobody wants to type seconds.
                self.fields[name].widget.attrs["step"] = "1"
        track_changes(self)
        #: What the user has changed, as options for ``dbos.schedules``. Validation fills it in.
        self.options: Data = {}

    def clean(self) -> Data:
        data = self.cleaned_data
        needed = _RULE_FIELDS.get(data.get("kind", ""), ())
        for name in {"cron", "every", "unit", "at"} - {*needed}:
            self.errors.pop(name, None)  # The user cannot see it.
        for name in needed:
            if name not in self.errors and not data[name]:
                self.add_error(name, self.fields[name].error_messages["required"])
        if not self.errors:
            self._collect(data, needed)
        return data

    def _collect(self, data: Data, rule_fields: tuple[str, ...]) -> None:
        changed = set(self.changed_data if self._current else self.fields)
        kind, zone = data["kind"], data["timezone"]
        if "timezone" in changed:
            self.options["timezone"] = zone
            # The times that the page shows now stand for other moments.
            changed |= {name for name in ("at", "start", "end") if data.get(name)}
        names = [kind] if changed & {"kind", *rule_fields} else []
        for name in [*names, *sorted(changed & {"start", "end"})]:
            value = data[name]
            try:
                if name == "every":
                    value = timedelta(seconds=value * int(data["unit"]))
                elif isinstance(value, datetime):
                    value = _in_zone(value, zone)
                timings.parts_of(value if name == "cron" else None, {name: value})
                self.options[name] = value
            except forms.ValidationError as error:
                self.add_error(name, error)
            except InvalidArgument as error:
                self.add_error(name, str(error))
            except OverflowError:
                self.add_error(name, gettext("This is too far away."))

    def applied_to(self, current: Timing | None) -> Timing:
        """Returns the timing that results from a valid form's changes."""
        return timings.combine(timings.parts_of(self.options.get("cron"), self.options), current)


class PoliciesForm(forms.Form):
    """This form holds the name of a new schedule, and the options that are not about time."""

    name = forms.CharField(max_length=200, label=_("Name"))
    catch_up = forms.ChoiceField(
        label=_("Missed runs"),
        choices=[
            ("latest", _("Run the latest")),
            ("all", _("Run them all")),
            ("none", _("Skip them")),
        ],
        help_text=_("After a time when no worker was running."),
    )
    overlap = forms.ChoiceField(
        label=_("If the last run has not ended"),
        choices=[("allow", _("Run anyway")), ("skip", _("Skip this run"))],
    )
    queue = forms.ChoiceField(required=False, label=_("Queue"))

    def __init__(self, data: Any, row: Schedule | None) -> None:
        super().__init__(data)
        queues = {queue.name for queue in run_time.list()}
        if row is not None:
            del self.fields["name"]
            own = row.options.get("queue") or ""
            self.initial = {"catch_up": row.catch_up, "overlap": row.overlap, "queue": own}
            queues |= {own} - {""}
            track_changes(self)
        queue: Any = self.fields["queue"]
        queue.choices = [("", _("Its usual queue")), *((name, name) for name in sorted(queues))]

    @property
    def options(self) -> Data:
        """What the user has changed, as options for ``dbos.schedules``."""
        return {key: self.cleaned_data[key] or None for key in self.changed_data if key != "name"}
