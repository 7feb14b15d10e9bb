"""Formats stored values for display. It decodes no values, so it needs none of their classes.

It works on the text, and not with ``json.dumps``, because a value can be many megabytes long. The
admin fetches only its beginning, which a JSON parser would reject.
"""

import re

from ..errors import SerializationError, WorkflowRedacted
from .formats import REDACTED_WORD, TAG, TAGGED, unwrap
from .text import clean_text

STRING = r'"(?:[^"\\]|\\.)*+"?'
#: One token of JSON. A tagged string, such as a decimal, counts as one token, and so does a
#: reference to a model instance.
_PIECE = re.compile(
    rf'\{{"{TAG}":"(?P<tag>\w+)","value":(?P<scalar>{STRING})\}}'
    rf'|\{{"{TAG}":"model","class":"(?P<model>[\w.]+)","value":(?P<key>-?\d+|{STRING}),'
    rf'"database":(?P<database>{STRING})\}}'
    rf'|{STRING}|\[\]|\{{\}}|[^\s"\[\]{{}},:][^"\[\]{{}},:\n]*|\S'
)


def preview(text: str | None, format: str | None, limit: int) -> str:
    """Returns indented JSON of at most ``limit`` characters, however large the value is."""
    if text is None or limit < 1:
        return ""
    try:
        shown = _indent(*unwrap(text, format), limit)
    except WorkflowRedacted:
        shown = REDACTED_WORD
    except SerializationError as exc:
        shown = str(exc)
    return clean_text(shown if len(shown) <= limit else shown[: limit - 1] + "…")


def _indent(text: str, format: str, limit: int) -> str:
    # Tags and white space get shorter in the output, so filling it can take more than `limit`
    # characters of input.
    end = 8 * limit + 100
    parts, size, depth = [], 0, 0
    for match in _PIECE.finditer(text, 0, end):
        piece = match[0]
        if match["tag"] and format == TAGGED:
            piece = f"{match['tag']}({match['scalar']})"
        elif match["model"] and format == TAGGED:
            using = "" if match["database"] == '"default"' else f", using={match['database']}"
            piece = f"{match['model']}({match['key']}{using})"
        elif piece in ("[", "{", ","):
            depth += piece != ","
            piece += "\n" + "  " * depth
        elif piece in ("]", "}"):
            depth -= 1
            piece = "\n" + "  " * depth + piece
        elif piece == ":":
            piece = ": "
        parts.append(piece)
        size += len(piece)
        if size > limit:
            break
    return "".join(parts) + ("…" if len(text) > end else "")
