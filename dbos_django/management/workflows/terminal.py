"""Text for a terminal, and values for JSON."""

import unicodedata
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from ...errors import SerializationError
from ...formatting import local_time, stamp
from ...serialization import describe_error, preview
from ...serialization.formats import unwrap
from ...serialization.text import parse


def printable(text: str) -> str:
    """Stored text must not move the cursor, forge a line or reverse the reading order."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


def table(rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    padded = (
        [cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        for row in cells
    )
    return [(indent + "  ".join(row)).rstrip() for row in padded]


def block(text: str, indent: str = "  ") -> list[str]:
    """Indented, so that no line of it can pass for one of ours."""
    return [indent + line for line in text.rstrip("\n").split("\n")]


def moment(epoch_ms: int | None) -> datetime | None:
    return None if epoch_ms is None else local_time(epoch_ms)


def local(when: datetime | None) -> str:
    return "" if when is None else stamp(when)


def one_line(text: str | None, format: str | None, limit: int = 60) -> str:
    line = "".join(
        piece.lstrip(" ") + " " * piece.endswith(",")
        for piece in preview(text, format, 20 * limit).split("\n")
    )
    return line if len(line) <= limit else line[: limit - 1] + "…"


def stored_json(text: str | None, format: str | None) -> Any:
    """A value as it is stored, tags and all, so that none of its classes is needed."""
    try:
        return None if text is None else parse(unwrap(text, format).text)
    except (SerializationError, ValueError, RecursionError) as error:
        return {"unreadable": str(error)}


def stored_error(text: str | None, format: str | None) -> dict[str, str] | None:
    return None if text is None else vars(describe_error(text, format))
