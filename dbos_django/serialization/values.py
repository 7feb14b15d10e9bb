"""Serializes results, messages and arguments, and loads them again."""

from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from django.db.models import Model

from .. import conf
from ..errors import SerializationError
from .decoder import Decoder
from .encoder import Encoder
from .formats import PORTABLE, TAG, TAGGED, Payload, explain, size_of, unwrap, wrap
from .plain import write_if_plain
from .refusal import Refusal, too_large
from .text import parse

# DBOS marks the end of a stream with this JSON string. If a project stores the same string as a
# value, we tag it, so that it does not close the stream.
_STREAM_CLOSED = b'"__DBOS_STREAM_CLOSED__"'
_STREAM_CLOSED_AS_DATA = orjson.dumps({TAG: "str", "value": orjson.loads(_STREAM_CLOSED)})

_IMMUTABLE = frozenset((type(None), bool, int, float, str))
_DECODER = Decoder()


def dump(value: object) -> Payload:
    """Serializes a value, or raises ``SerializationError`` with the reason why it cannot."""
    return _dump(value, "value", 0)


def round_trip(value: object) -> tuple[Payload, Any]:
    """Serializes a value, and also returns the copy of it that a replay would load."""
    payload, _ = _write(value, "value", 0)
    if payload.format == PORTABLE:
        return payload, value if type(value) in _IMMUTABLE else orjson.loads(payload.text)
    return payload, _read_back(payload, "value")


def load(text: str | None, format: str | None) -> Any:
    """Returns the value that stored text in this format stands for."""
    if text is None:
        return None
    if format != PORTABLE:
        text, format = unwrap(text, format)
    try:
        tree = parse(text)
        return tree if format == PORTABLE else _DECODER.decode(tree)
    except SerializationError:
        raise
    except Exception as exc:
        raise SerializationError(
            f"The stored value is corrupt, or no longer fits the code ({explain(exc)})."
        ) from exc


def dump_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], instances: list[Model] | None = None
) -> Payload:
    """Serializes a call's arguments, in the envelope that DBOS uses for them.

    The model instances among them are appended to ``instances``.
    """
    envelope = {"positionalArgs": list(args), "namedArgs": dict(kwargs)}
    # The envelope's two levels do not count as the arguments' nesting.
    return _dump(envelope, "arguments", -2, instances)


def load_arguments(text: str | None, format: str | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the stored positional and keyword arguments."""
    envelope = load(text, format)
    if envelope is None:
        return (), {}
    # A non-empty dict with neither key probably holds arguments that a client wrote without the
    # envelope. Refuse it, or they would be dropped silently.
    if type(envelope) is dict and (
        "positionalArgs" in envelope or "namedArgs" in envelope or not envelope
    ):
        args, kwargs = envelope.get("positionalArgs"), envelope.get("namedArgs")
        if (args is None or type(args) is list) and (kwargs is None or type(kwargs) is dict):
            return tuple(args or ()), kwargs or {}
    raise SerializationError(
        'The stored arguments must have the form {"positionalArgs": [...], "namedArgs": {...}}.'
    )


def _dump(value: object, what: str, depth: int, instances: list[Model] | None = None) -> Payload:
    payload, may_not_load = _write(value, what, depth, instances)
    if may_not_load:
        _read_back(payload, what)
    return payload


def _write(
    value: object, what: str, depth: int, instances: list[Model] | None = None
) -> tuple[Payload, bool]:
    """Returns the payload, and whether it might fail to load.

    It might if loading involves the project's classes or serializer, and only trying can tell.
    """
    config = conf.config()
    limit = config.max_payload_bytes
    format, may_not_load = PORTABLE, False
    try:
        data = write_if_plain(value, limit, depth)
        if data is None:
            encoder = Encoder(limit, signed=True)
            data = orjson.dumps(encoder.encode(value, depth))
            format, may_not_load = TAGGED if encoder.used_tags else PORTABLE, encoder.used_classes
            if instances is not None:
                instances += encoder.instances
        if data == _STREAM_CLOSED:
            data, format = _STREAM_CLOSED_AS_DATA, TAGGED
        if len(data) > limit:
            raise too_large()
        if config.serializer is None:
            return Payload(data.decode(), format), may_not_load
        payload = wrap(data.decode(), config.serializer)
        if size_of(payload.text) > limit:
            raise too_large()
        return payload, True
    except Refusal as refusal:
        raise refusal.error(what) from None
    except SerializationError:
        raise
    except Exception as exc:
        raise SerializationError(f"Cannot store {what}: {explain(exc)}") from exc


def _read_back(payload: Payload, what: str) -> Any:
    try:
        return load(*payload)
    except SerializationError as exc:
        raise SerializationError(f"Cannot store {what}, as it would not load again. {exc}") from exc
