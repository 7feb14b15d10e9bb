"""Strings that Postgres accepts, and JSON read without loss."""

import json
from typing import Any

import orjson

# Turns whatever can precede a number into a space, and its sign and digits into zeros.
_NUMBER_SHAPES = bytes.maketrans(b"[,:\n\r\t-123456789", b"      0000000000")
_LONG_INTEGER = b"0" * 20
_REPLACEMENTS = dict.fromkeys([0, *range(0xD800, 0xE000)], "\N{REPLACEMENT CHARACTER}")


def has_surrogates(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def is_clean(text: str) -> bool:
    return "\0" not in text and (text.isascii() or not has_surrogates(text))


def clean_text(text: str) -> str:
    """Replace what a text column refuses, NUL and lone surrogates, with U+FFFD."""
    return text if is_clean(text) else text.translate(_REPLACEMENTS)


def shorten(text: str, limit: int) -> str:
    """Cut out the middle, since a traceback says the most at its two ends."""
    if len(text) <= limit:
        return text
    half = max(limit - 1, 0) // 2
    return f"{text[:half]}…{text[len(text) - half :]}"


def text_of(value: object) -> str:
    """`str(value)`, even when that raises."""
    try:
        return str.__str__(str(value))
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def parse(text: str) -> Any:
    """Read JSON, other clients' included.

    They write things that we never do. orjson refuses NaN and lone surrogates, and silently
    rounds integers past 64 bits, so all those go to the slower standard parser.
    """
    try:
        data = text.encode()
        shapes = data.translate(_NUMBER_SHAPES)
        if shapes.find(b" " + _LONG_INTEGER) < 0 and not shapes.startswith(_LONG_INTEGER):
            return orjson.loads(data)
    except ValueError:
        pass
    return json.loads(text)
