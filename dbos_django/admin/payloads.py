"""Stored values for a page, cut in the database so that a huge one is never fetched."""

from contextlib import suppress
from typing import NamedTuple

from django.db.models import Case, F, Q, TextField, When
from django.db.models.functions import Left

from ..errors import SerializationError
from ..models import OperationOutput
from ..serialization import PORTABLE, TAGGED, ErrorRecord, describe_error, preview
from ..serialization.formats import unwrap
from ..serialization.text import parse, shorten
from ..status import StepName

#: Characters of one value: in a list of them, at the top of a page, and on a page of its own.
SHORT, LONG, WHOLE = 1000, 5000, 100_000
# An error has to be parsed, so it is fetched whole or not at all. Its traceback is at most 64 KiB.
ERROR_SIZE = 200_000


class Value(NamedTuple):
    text: str
    is_truncated: bool

    @property
    def line(self) -> str:
        return " ".join(self.text[:300].split())


def head(column: str, limit: int, format: str = "serialization") -> Case:
    """As much of a column as ``preview`` reads. A custom serializer needs all of it."""
    built_in = Q(**{f"{format}__in": [PORTABLE, TAGGED]}) | Q(**{f"{format}__isnull": True})
    cut = When(built_in, then=Left(column, 8 * limit + 101))
    return Case(cut, default=F(column), output_field=TextField())


def error_head(column: str = "error") -> Case:
    return head(column, ERROR_SIZE // 8)


def value(text: str | None, format: str | None, limit: int) -> Value | None:
    if text is None:
        return None
    shown = preview(text, format, limit)
    return Value(shown, shown.endswith("…"))


def error(text: str | None, format: str | None, limit: int) -> ErrorRecord | None:
    if text is None:
        return None
    if len(text) > ERROR_SIZE and format in (None, PORTABLE, TAGGED):
        return ErrorRecord("A very large error", "", preview(text, format, limit))
    found = describe_error(text, format)
    return ErrorRecord(
        shorten(found.name, 200), shorten(found.message, limit), shorten(found.traceback, 4 * limit)
    )


def undo_step(text: str | None, format: str | None) -> str:
    """The name of the step that a ``compensate`` checkpoint registers, without its arguments."""
    with suppress(SerializationError, ValueError, LookupError, TypeError):
        return str(parse(unwrap(text or "", format).text)["step"])
    return "an unreadable step"


class Compensations(NamedTuple):
    total: int
    #: The first few to run, in that order.
    steps: list[str]

    @property
    def unnamed(self) -> int:
        return self.total - len(self.steps)


def compensations(ids: list[str], before: int | None = None) -> Compensations:
    found = OperationOutput.objects.filter(workflow_uuid__in=ids, function_name=StepName.COMPENSATE)
    if before is not None:
        found = found.filter(function_id__lt=before)
    first = found.order_by("workflow_uuid", "-function_id").values_list("output", "serialization")
    return Compensations(found.count(), [undo_step(*row) for row in first[:12]])
