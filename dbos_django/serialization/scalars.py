"""Defines how to store the standard types that contain no other values, such as ``Decimal``."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID


class Codec(NamedTuple):
    """A type's tag, with the functions that convert its values to and from JSON."""

    tag: str
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


# The codecs for int, float and str are used only when JSON cannot hold the value.
SCALARS: dict[type, Codec] = {
    # Converting to hexadecimal takes linear time, and Python does not limit the number of its
    # digits.
    int: Codec("int", hex, lambda text: int(text, 16)),
    float: Codec("float", repr, float),
    # JSON's own escapes would join two lone surrogates into one character.
    str: Codec(
        "str",
        lambda text: text.encode("unicode_escape").decode(),
        lambda text: text.encode().decode("unicode_escape"),
    ),
    bytes: Codec("bytes", _base64, lambda text: b64decode(text, validate=True)),
    bytearray: Codec("bytearray", _base64, lambda text: bytearray(b64decode(text, validate=True))),
    Decimal: Codec("decimal", str, Decimal),
    UUID: Codec("uuid", str, UUID),
    date: Codec("date", date.isoformat, date.fromisoformat),
    timedelta: Codec(
        "timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: timedelta(*parts),
    ),
}

#: The factories that a stored ``defaultdict`` may have, by name.
DEFAULT_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, Decimal)}
