"""Formats stored values and tables for a terminal, or for ``--json``."""

import unicodedata
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from ...errors import SerializationError
from ...formatting import stamp
from ...serialization import describe_error, preview
from ...serialization.formats import REDACTED, REDACTED_TEXT, unwrap
from ...serialization.text import parse


def printable(text: str) -> str:
    """Escapes control characters, so that stored text cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def encodable(text: str, stream: object) -> str:
    """Escapes the characters that a stream's encoding lacks. On Windows, a pipe is not UTF-8."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _display_width(text: str) -> int:
    """Returns how many terminal columns the text takes. East Asian characters take two."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


def table(rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(_display_width, column)) for column in zip(*cells, strict=True)]
    padded = (
        [
            cell + " " * (width - _display_width(cell))
            for cell, width in zip(row, widths, strict=True)
        ]
        for row in cells
    )
    return [(indent + "  ".join(row)).rstrip() for row in padded]


def block(text: str, indent: str = "  ") -> list[str]:
    """Indents stored text, so that none of its lines can be mistaken for the command's own."""
    return [indent + line for line in text.rstrip("\n").split("\n")]


def format_time(when: datetime | None) -> str:
    return "" if when is None else stamp(when)


def one_line(text: str | None, format: str | None, limit: int = 60) -> str:
    line = "".join(
        piece.lstrip(" ") + " " * piece.endswith(",")
        for piece in preview(text, format, 20 * limit).split("\n")
    )
    return line if len(line) <= limit else line[: limit - 1] + "…"


def stored_json(text: str | None, format: str | None) -> Any:
    """Returns a value in its stored JSON form, so that its classes need not be importable."""
    if text is not None and format == REDACTED:
        return parse(REDACTED_TEXT)
    try:
        return None if text is None else parse(unwrap(text, format).text)
    except (SerializationError, ValueError, RecursionError) as error:
        return {"unreadable": str(error)}


def stored_error(text: str | None, format: str | None) -> dict[str, str] | None:
    return None if text is None else vars(describe_error(text, format))
