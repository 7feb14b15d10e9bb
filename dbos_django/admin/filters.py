"""Defines the workflow list's sidebar filters. None of them scans the table to find its choices."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from django import forms
from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..arguments import epoch_ms
from ..engine import definitions
from ..formatting import DAY, HOUR, MINUTE
from ..inspection import clock, labels
from ..inspection.filters import known_names
from ..inspection.stuck import CRASH_LOOPING, UNDO_FAILED
from ..models import QueueState, Worker
from ..serialization.text import is_clean

_QUEUES_OFFERED = 100

PERIODS = {
    "15m": (_("The last 15 minutes"), 15 * MINUTE),
    "1h": (_("The last hour"), HOUR),
    "24h": (_("The last 24 hours"), DAY),
    "7d": (_("The last 7 days"), 7 * DAY),
    "30d": (_("The last 30 days"), 30 * DAY),
}


class StatusFilter(admin.SimpleListFilter):
    """This filter offers each status, and a few groups of workflows such as the blocked ones."""

    title, parameter_name = _("status"), "status"
    groups = {
        "live": (_("Not ended"), labels.FILTERS["live"]),
        "blocked": (_("Blocked"), labels.FILTERS["blocked"]),
        "crashing": (_("Crash-looping"), CRASH_LOOPING),
        "undo_failed": (_("Undo failed"), UNDO_FAILED),
    }

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        live, *troubled = [(key, str(group[0])) for key, group in self.groups.items()]
        plain = [(str(status), gettext(label)) for status, label in labels.LABELS.items()]
        return [live, *plain, *troubled]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not (value := self.value()):
            return queryset
        return queryset.filter(self.groups[value][1] if value in self.groups else Q(status=value))


class ColumnFilter(admin.SimpleListFilter):
    """This filter offers the values that the code, the workers or the newest workflows have."""

    parameter_name: str

    def known(self) -> Iterable[str | None]:
        raise NotImplementedError

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        newest = model_admin.get_queryset(request).order_by("-created_at")
        recent = newest.values_list(self.parameter_name, flat=True)[:500]
        return [(v, v) for v in sorted(filter(None, {*self.known(), *recent, self.value()}))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(**{self.parameter_name: self.value()}) if self.value() else queryset


class NameFilter(ColumnFilter):
    """This filter selects workflows by name."""

    title, parameter_name = _("name"), "name"

    def known(self) -> Iterable[str | None]:
        # Every step could be started as a job. Those that are, show among the newest workflows.
        return known_names() - definitions.job_names()


class QueueFilter(ColumnFilter):
    """This filter selects workflows by queue."""

    title, parameter_name = _("queue"), "queue_name"

    def known(self) -> Iterable[str | None]:
        stored = QueueState.objects.order_by("name").values_list("name", flat=True)
        if len(names := list(stored[: _QUEUES_OFFERED + 1])) > _QUEUES_OFFERED:
            self.title = _("queue (the Queues page has more)")
        return [*definitions.declared_queues(), *names[:_QUEUES_OFFERED]]


class VersionFilter(ColumnFilter):
    """This filter selects workflows by application version."""

    title, parameter_name = _("version"), "application_version"

    def known(self) -> Iterable[str | None]:
        return Worker.objects.values_list("application_version", flat=True)


class FormFilter(admin.ListFilter):
    """This filter shows a form to fill in, rather than only a list of choices."""

    template = "admin/dbos_django/parts/form_filter.html"
    form_class: ClassVar[type[forms.Form]]

    def __init__(self, request: HttpRequest, params: Any, model: Any, model_admin: Any) -> None:
        super().__init__(request, params, model, model_admin)
        given = {key: params.pop(key)[-1] for key in self.form_class.base_fields if key in params}
        self.form = self.form_class(given)
        if not self.form.is_valid() and request.method == "POST":
            raise IncorrectLookupParameters

    def has_output(self) -> bool:
        return True

    def expected_parameters(self) -> list[str | None]:
        return list(self.form_class.base_fields)

    def condition(self, data: dict[str, Any]) -> Q:
        raise NotImplementedError

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not self.form.is_valid():
            return queryset.none()
        return queryset.filter(self.condition(self.form.cleaned_data))

    def choices(self, changelist: Any) -> Iterator[Any]:
        own = self.expected_parameters()
        self.other_parameters = [
            (key, value) for key, value in changelist.params.items() if key not in own
        ]
        yield {
            "selected": not any(self.form.data.values()),
            "query_string": changelist.get_query_string(dict.fromkeys(own)),
            "display": _("All"),
        }


class DateTimeLocalInput(forms.DateTimeInput):
    """This widget is the browser's own date and time picker."""

    input_type = "datetime-local"


class TimeForm(forms.Form):
    """This form takes either a preset period or a range of times."""

    created = forms.ChoiceField(
        required=False, choices=[(key, key) for key in PERIODS], widget=forms.HiddenInput
    )
    since = forms.DateTimeField(required=False, label=_("From"), widget=DateTimeLocalInput)
    until = forms.DateTimeField(required=False, label=_("To"), widget=DateTimeLocalInput)


class TimeFilter(FormFilter):
    """This filter selects workflows by when they were created."""

    title = _("time of creation")
    form_class = TimeForm

    def condition(self, data: dict[str, Any]) -> Q:
        found = Q()
        if data["created"]:
            found &= Q(created_at__gte=clock.now() - PERIODS[data["created"]][1])
        if data["since"]:
            found &= Q(created_at__gte=epoch_ms(data["since"], "since"))
        if data["until"]:
            found &= Q(created_at__lt=epoch_ms(data["until"], "until"))
        return found

    def choices(self, changelist: Any) -> Iterator[Any]:
        yield from super().choices(changelist)
        for key, (label, _length) in PERIODS.items():
            parameters = {"created": key, "since": None, "until": None}
            yield {
                "selected": self.form.data.get("created") == key,
                "query_string": changelist.get_query_string(parameters),
                "display": label,
            }


class AttributeForm(forms.Form):
    """This form takes one attribute as key=value."""

    attribute = forms.RegexField(
        r"^[^=]+=",
        required=False,
        label="",
        widget=forms.TextInput({"placeholder": _("key=value"), "aria-label": _("Attribute")}),
        error_messages={"invalid": _("Write it as key=value.")},
    )


class AttributeFilter(FormFilter):
    """This filter selects workflows by one of their attributes."""

    title = _("attribute")
    form_class = AttributeForm

    def condition(self, data: dict[str, Any]) -> Q:
        return has_attribute(data["attribute"]) if data["attribute"] else Q()


def has_attribute(pair: str) -> Q:
    """Returns the condition for "key=value". ``tenant=7`` matches the number and the string."""
    key, _equals, text = (part.strip() for part in pair.partition("="))
    found = Q(attributes__contains={key: text})
    try:
        value = json.loads(text)
        storable = json.dumps(value, allow_nan=False, ensure_ascii=False)
    except (ValueError, RecursionError):
        return found
    if not is_clean(storable) or "\\u0000" in storable:
        return found
    return found | Q(attributes__contains={key: value})
