"""Reads stored inputs, results and errors for display.

Long values are truncated in the database, so that a huge one is never fetched.
"""

from contextlib import suppress
from typing import NamedTuple

from django.db.models import Case, F, Q, TextField, When
from django.db.models.functions import Left
from django.utils.translation import gettext as _

from ..errors import SerializationError
from ..models import OperationOutput
from ..serialization import PORTABLE, TAGGED, ErrorRecord, describe_error, preview
from ..serialization.formats import unwrap
from ..serialization.text import parse, shorten
from ..status import StepName

#: How many characters of a value are shown: in a list, on the workflow's page, and on the value's
#: own page.
SHORT, LONG, WHOLE = 1000, 5000, 100_000
# An error can only be parsed whole, so a longer one is shown as raw text. A traceback is at most 64
# KiB.
ERROR_SIZE = 200_000


class Preview(NamedTuple):
    """A preview is the beginning of a stored value, as text."""

    text: str
    is_truncated: bool

    @property
    def line(self) -> str:
        """The text as one short line."""
        return " ".join(self.text[:300].split())


def truncated_column(column: str, limit: int, format: str = "serialization") -> Case:
    """Selects as much of a column as a preview of ``limit`` characters needs.

    A value from a custom serializer is selected whole, since part of one cannot be decoded.
    """
    built_in = Q(**{f"{format}__in": [PORTABLE, TAGGED]}) | Q(**{f"{format}__isnull": True})
    truncated = When(built_in, then=Left(column, 8 * limit + 101))
    return Case(truncated, default=F(column), output_field=TextField())


def truncated_error(column: str = "error") -> Case:
    return truncated_column(column, ERROR_SIZE // 8)


def number(text: str | None) -> int | None:
    """Reads a step id, an offset or a page number from a query string."""
    return int(text) if text and text.isdecimal() and len(text) < 10 else None


def preview_of(text: str, format: str | None, limit: int) -> Preview:
    shown = preview(text, format, limit)
    return Preview(shown, shown.endswith("…"))


def value_preview(text: str | None, format: str | None, limit: int) -> Preview | None:
    return None if text is None else preview_of(text, format, limit)


def error_preview(text: str | None, format: str | None, limit: int) -> ErrorRecord | None:
    if text is None:
        return None
    if len(text) > ERROR_SIZE and format in (None, PORTABLE, TAGGED):
        return ErrorRecord(_("A very large error"), "", preview(text, format, limit))
    found = describe_error(text, format)
    return ErrorRecord(
        shorten(found.name, 200), shorten(found.message, limit), shorten(found.traceback, 4 * limit)
    )


def compensation_name(text: str | None, format: str | None) -> str:
    """Returns the name of the step that a ``compensate`` checkpoint registered."""
    with suppress(SerializationError, ValueError, LookupError, TypeError):
        return str(parse(unwrap(text or "", format).text)["step"])
    return _("an unreadable step")


class Compensations(NamedTuple):
    """This holds how many compensations are registered, and the names of the first few."""

    total: int
    #: The first few to run, in that order.
    steps: list[str]

    @property
    def unnamed(self) -> int:
        return self.total - len(self.steps)


def compensations(ids: list[str], before: int | None = None) -> Compensations:
    """Reads the compensations of these workflows, optionally only those before a step."""
    found = OperationOutput.objects.filter(workflow_uuid__in=ids, function_name=StepName.COMPENSATE)
    if before is not None:
        found = found.filter(function_id__lt=before)
    first = found.order_by("workflow_uuid", "-function_id").values_list("output", "serialization")
    return Compensations(found.count(), [compensation_name(*row) for row in first[:12]])
