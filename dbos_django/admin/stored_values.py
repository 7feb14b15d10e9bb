"""Reads a workflow's input and result, and serves the page and the download of one long value."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from django.db.models import QuerySet, TextField, Value
from django.http import Http404, HttpResponse
from django.utils.http import content_disposition_header
from django.utils.text import slugify
from django.utils.translation import gettext as _

from .. import signatures
from ..engine import definitions
from ..errors import SerializationError
from ..models import (
    Notification,
    OperationOutput,
    StreamValue,
    WorkflowEvent,
    WorkflowInput,
    WorkflowOutput,
    WorkflowStatus,
)
from ..serialization import ErrorRecord
from ..serialization.formats import TAG, unwrap
from ..serialization.text import is_clean, parse
from . import payloads
from .payloads import Preview

#: An input has to be read whole to be split into arguments. A longer one is shown as it is stored.
_SPLIT_LIMIT = 8 * 2**20
_ARGUMENTS_SHOWN = 50


class Argument(NamedTuple):
    """An argument is one value of a workflow's input. The name is empty for an unsplit input."""

    name: str
    value: Preview


def _inputs(row: WorkflowStatus) -> QuerySet[Any]:
    rows = WorkflowInput.objects.filter(pk=row.pk)
    return rows.annotate(serialization=Value(row.serialization, TextField()))


def arguments_of(row: WorkflowStatus, limit: int) -> list[Argument]:
    """Returns previews of the arguments, named after the parameters of today's function."""
    column = payloads.truncated_column("inputs", _SPLIT_LIMIT // 8)
    if (stored := _inputs(row).values_list(column, flat=True).first()) is None:
        return []
    return named_arguments(row.name, stored, row.serialization, limit)


def named_arguments(
    function: str | None, stored: str, serialization: str | None, limit: int, skip: int = 0
) -> list[Argument]:
    """Splits stored arguments. ``skip`` counts the first parameters that are not among them."""
    with suppress(SerializationError, ValueError, RecursionError):
        text, format = unwrap(stored, serialization)
        if (pairs := _split(function, parse(text), skip)) is not None:
            return [
                Argument(name, payloads.preview_of(_as_json(value), format, limit))
                for name, value in pairs
            ]
    return [Argument("", payloads.preview_of(stored, serialization, limit))]


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _split(name: str | None, envelope: object, skip: int) -> list[tuple[str, object]] | None:
    """Names the values in stored arguments, or returns None if they have another shape."""
    if not isinstance(envelope, dict) or envelope.keys() - {"positionalArgs", "namedArgs"}:
        return None
    args, kwargs = envelope.get("positionalArgs") or [], envelope.get("namedArgs") or {}
    if not isinstance(args, list) or not isinstance(kwargs, dict) or TAG in kwargs:
        return None
    found = definitions.workflows.get(name or "")
    parameters = []
    if found:
        parameters = [*signatures.signature(found.fn).parameters.values()][
            found.supplied_parameters :
        ]
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][skip:]
    pairs = list(zip(names, args, strict=False))
    rest = args[len(names) :]
    if variadic := next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), None):
        pairs += [(f"*{variadic}", rest)] * bool(rest)
    else:
        numbered = enumerate(rest, len(names) + 1)
        pairs += [(_("Argument %(number)s") % {"number": n}, value) for n, value in numbered]
    pairs += kwargs.items()
    return pairs if len(pairs) <= _ARGUMENTS_SHOWN else None


def _outputs(row: WorkflowStatus) -> QuerySet[Any]:
    return WorkflowOutput.objects.filter(pk=row.pk)


def _read(row: WorkflowStatus, rows: QuerySet[Any], column: Any) -> tuple[str | None, str | None]:
    """Returns a stored text and its format. Only a result may rely on the workflow's format."""
    text, format = rows.values_list(column, "serialization").first() or (None, None)
    return text, format or (row.serialization if rows.model is WorkflowOutput else None)


def _value(row: WorkflowStatus, rows: QuerySet[Any], column: str, limit: int) -> Preview | None:
    text, format = _read(row, rows, payloads.truncated_column(column, limit))
    return payloads.value_preview(text, format, limit)


def _error(row: WorkflowStatus, rows: QuerySet[Any], limit: int) -> ErrorRecord | None:
    return payloads.error_preview(*_read(row, rows, payloads.truncated_error()), limit)


def result_of(row: WorkflowStatus) -> Preview | None:
    return _value(row, _outputs(row), "output", payloads.LONG)


def error_of(row: WorkflowStatus) -> ErrorRecord | None:
    return _error(row, _outputs(row), payloads.LONG)


class _Source(NamedTuple):
    """A source is the row that a query string names, and the columns of it that hold values."""

    title: str
    rows: QuerySet[Any]
    columns: tuple[str, ...]


def _source(row: WorkflowStatus, query: Mapping[str, Any]) -> _Source:
    if not all(map(is_clean, query.values())):
        raise Http404
    names: dict[str, Any] = {"id": row.pk}
    rows: QuerySet[Any]
    if "step" in query:
        names["step"] = payloads.number(query["step"]) or 0
        rows = OperationOutput.objects.filter(workflow_uuid=row.pk, function_id=names["step"])
        source = _Source(_("Step %(step)s of %(id)s") % names, rows, ("output", "error"))
    elif "message" in query:
        rows = Notification.objects.filter(destination_uuid=row.pk, pk=query["message"])
        source = _Source(_("A message to %(id)s") % names, rows, ("message",))
    elif "event" in query:
        names["key"] = query["event"]
        rows = WorkflowEvent.objects.filter(workflow_uuid=row.pk, key=names["key"])
        source = _Source(_("The event “%(key)s” of %(id)s") % names, rows, ("value",))
    elif "stream" in query:
        names |= {"key": query["stream"], "offset": payloads.number(query.get("offset")) or 0}
        rows = StreamValue.objects.filter(
            workflow_uuid=row.pk, key=names["key"], offset=names["offset"]
        )
        title = _("Value %(offset)s of the stream “%(key)s” of %(id)s") % names
        source = _Source(title, rows, ("value",))
    else:
        return _Source(_("Input and result of %(id)s") % names, _outputs(row), ("output", "error"))
    if not source.rows.exists():
        raise Http404
    return source


def page_context(row: WorkflowStatus, query: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the context for the "Show more" page of a truncated value."""
    title, rows, columns = _source(row, query)
    is_own = rows.model is WorkflowOutput
    return {
        "title": title,
        "original": row,
        "arguments": arguments_of(row, payloads.WHOLE) if is_own else [],
        "is_result": "error" in columns,
        "value": _value(row, rows, columns[0], payloads.WHOLE),
        "error": _error(row, rows, payloads.WHOLE) if "error" in columns else None,
        "limit": payloads.WHOLE,
    }


def download(row: WorkflowStatus, query: Mapping[str, Any]) -> HttpResponse:
    """Sends a whole value as a JSON file. ``download`` is "input", "value" or "error"."""
    part, (_title, rows, columns) = query["download"], _source(row, query)
    column = dict(zip(("value", "error"), columns, strict=False)).get(part)
    if part == "input":
        rows, column = _inputs(row), "inputs"
    text, format = _read(row, rows, column) if column else (None, None)
    if text is None:
        raise Http404
    # If it cannot be decoded, it is sent as it is stored. The value's page says why.
    with suppress(SerializationError):
        text = unwrap(text, format).text
    response = HttpResponse(text, content_type="application/json")
    return as_file(response, f"{row.pk}-{part}")


def as_file(response: HttpResponse, name: str) -> HttpResponse:
    header = content_disposition_header(True, f"{slugify(name) or 'workflow'}.json")
    response["Content-Disposition"] = header or ""
    return response
