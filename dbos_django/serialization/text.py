"""Provides helpers that make strings safe for Postgres, shorten them, and parse JSON exactly."""

import json
from typing import Any

import orjson

# A translation table for finding long integers quickly. It turns whatever can precede a number into
# a space, and a number's sign and digits into zeros.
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
    """Returns whether a Postgres text column can hold the string."""
    return "\0" not in text and (text.isascii() or not has_surrogates(text))


def clean_text(text: str) -> str:
    """Replaces NUL and lone surrogates, which a text column refuses, with U+FFFD."""
    return text if is_clean(text) else text.translate(_REPLACEMENTS)


def shorten(text: str, limit: int) -> str:
    """Shortens text by removing its middle, since a traceback says the most at its two ends."""
    if len(text) <= limit:
        return text
    half = max(limit - 1, 0) // 2
    return f"{text[:half]}…{text[len(text) - half :]}"


def text_of(value: object) -> str:
    """Returns ``str(value)``, or a placeholder if that raises."""
    try:
        return str.__str__(str(value))
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def parse(text: str) -> Any:
    """Parses JSON, including what other clients write and we never do.

    orjson refuses NaN and lone surrogates, and silently rounds integers beyond 64 bits. Text with
    any of those goes to the slower parser of the standard library.
    """
    try:
        if len(text) < len(_LONG_INTEGER):
            return orjson.loads(text)
        data = text.encode()
        shapes = data.translate(_NUMBER_SHAPES)
        if shapes.find(b" " + _LONG_INTEGER) < 0 and not shapes.startswith(_LONG_INTEGER):
            return orjson.loads(data)
    except ValueError:
        pass
    return json.loads(text)
