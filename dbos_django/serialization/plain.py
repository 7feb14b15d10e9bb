"""Writes plain JSON: as the fast path for simple values, and for ``jsonb`` columns."""

from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from math import isfinite
from typing import Any
from uuid import UUID

import orjson
from django.db.models import Model

from .. import conf
from ..errors import InvalidArgument
from .classes import is_lazy_text
from .encoder import WORTH_REMEMBERING, Encoder, Node
from .formats import MAX_DEPTH, TAG
from .references import ModelReference
from .refusal import QUERIES, Refusal, too_large, unsupported
from .text import is_clean


class _NotPlain(Exception):
    """The signal that a value is not plain JSON, or is too large or too deep."""


def write_if_plain(value: object, limit: int, depth: int) -> bytes | None:
    """Returns the value as JSON, or None if the encoder must tag it or explain why it is refused.

    The value is checked first because orjson has no size limit, and would silently turn tuples,
    enums, UUIDs and NaN into something else.
    """
    try:
        if value is not None and type(value) is not int:
            _least_size([value], limit + 3, depth - 1, {})
        return orjson.dumps(value)
    except (_NotPlain, orjson.JSONEncodeError, RecursionError):
        return None


def _least_size(items: Any, room: int, depth: int, large: dict[tuple[int, int], int]) -> int:
    """Returns a lower bound on the size of a list or dict as JSON, or raises ``_NotPlain``."""
    size = 2 * len(items)
    if size > room or depth >= MAX_DEPTH:
        raise _NotPlain
    if type(items) is dict:
        try:
            # This also rejects keys that are not strings. orjson rejects subclasses of str later.
            size += sum(map(str.__len__, items))
        except TypeError:
            raise _NotPlain from None
        if TAG in items:
            raise _NotPlain
        items = items.values()
    for item in items:
        kind = type(item)
        if kind is str:
            size += len(item)
        elif kind is int:
            pass
        elif kind is dict or kind is list:
            inner = large.get((id(item), depth)) if large else None
            if inner is None:
                inner = _least_size(item, room - size, depth + 1, large)
                if inner > WORTH_REMEMBERING:
                    large[id(item), depth] = inner
            size += inner
        elif not (isfinite(item) if kind is float else kind is bool or item is None):
            raise _NotPlain
    if size > room:
        raise _NotPlain
    return size


class _JsonbEncoder(Encoder):
    """An encoder that refuses whatever would need a tag.

    It does accept values with an obvious JSON form, such as tuples and ``TextChoices`` members.
    """

    def encode(self, value: Any, depth: int = 0) -> Any:
        if type(value) is str and not is_clean(value):
            raise Refusal("jsonb cannot hold NUL or a lone surrogate. Remove it.")
        return super().encode(value, depth)

    def tagged(self, tag: str, value: Any) -> Node:
        what = {"int": "an integer past 64 bits", "float": "NaN or infinity"}.get(tag, f"a {tag}")
        raise Refusal(f"{what} is not plain JSON. Convert it to a string.")

    def dictionary(self, mapping: dict[Any, Any], depth: int) -> Node:
        node = {}
        try:
            for key, item in mapping.items():
                if not issubclass(type(key), str):
                    raise Refusal("a key in plain JSON is a string. Convert it with str().")
                node[self.encode(str.__str__(key))] = self.encode(item, depth)
        except Refusal as refusal:
            raise refusal.at_key(mapping, key) from None
        return node

    def other(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if issubclass(kind, dict):
            return self.dictionary(value, depth)
        if issubclass(kind, list | tuple):
            return self.items(value, depth)
        if issubclass(kind, Enum) and issubclass(kind, str | int):
            return self.encode(value.value, depth)
        if issubclass(kind, str) or is_lazy_text(kind):
            return self.encode(str.__str__(str(value)))
        if issubclass(kind, Model | ModelReference):
            raise Refusal("a model instance is not plain JSON. Use its primary key, or subject=.")
        if issubclass(kind, QUERIES):
            raise unsupported(kind)
        raise Refusal(
            f"a {kind.__name__} is not plain JSON. Use strings, numbers, booleans, lists and dicts."
        )


class _PortableEncoder(_JsonbEncoder):
    """An encoder that also takes the types that DBOS's portable format writes as strings."""

    def encode(self, value: Any, depth: int = 0) -> Any:
        if issubclass(type(value), date):
            value = value.isoformat()
        elif type(value) is Decimal or type(value) is UUID:
            value = str(value)
        return super().encode(value, depth)


def portable_json(value: object, what: str) -> str:
    """Returns JSON text for a real DBOS application, which knows none of our tags."""
    return plain_json(value, what, _PortableEncoder)


def plain_json(value: object, what: str, encoder: type[Encoder] = _JsonbEncoder) -> str:
    """Returns JSON text for a ``jsonb`` column. ``what`` names the value in an error message."""
    limit = conf.config().max_payload_bytes
    try:
        data = orjson.dumps(encoder(limit).encode(value))
        if len(data) > limit:
            raise too_large()
    except Refusal as refusal:
        raise refusal.error(what) from None
    return data.decode()


def stored_attributes(attributes: object) -> str | None:
    """Validates a workflow's attributes, and returns them as JSON."""
    if attributes is None:
        return None
    if not isinstance(attributes, Mapping):
        raise InvalidArgument(f"attributes must be a dict, not {type(attributes).__name__}.")
    return plain_json(dict(attributes), "attributes")
