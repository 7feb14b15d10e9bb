"""Serializes exceptions. ``rebuild`` does the reverse.

Recording a failure must not itself fail, so any part that cannot be stored is left out.
"""

from contextlib import suppress
from types import MemberDescriptorType
from typing import Any, cast
from urllib.error import HTTPError

import orjson
import psycopg

from .. import conf
from ..errors import SerializationError
from . import classes, http, imports
from .encoder import Encoder, Node
from .formats import MAX_DEPTH, PORTABLE, Payload, size_of, wrap
from .refusal import Refusal, too_deep
from .text import clean_text, shorten
from .tracebacks import StoredTraceback, format_traceback, message_of, printed

PYDANTIC_ERROR = "pydantic_core._pydantic_core:ValidationError"

# The attribute in which an exception that was rebuilt as a different class keeps its original name
# and classes.
ORIGIN = "__dbos_origin__"

# The attribute in which a rebuilt exception lists the attributes that were not stored.
NOT_KEPT = "__dbos_not_kept__"

_MAX_TRACEBACK = 64 * 1024
_MAX_NESTED_EXCEPTIONS = 5000
_LEFT_OUT: Any = object()


def dump_error(exc: BaseException, *, builtin: bool = False) -> Payload:
    """Serializes an exception within the size limit. ``builtin`` bypasses a custom serializer."""
    config = conf.config()
    room = limit = config.max_payload_bytes
    reason = "(too large to store)"
    # Escaping and the custom serializer enlarge the text by an unknown factor, so keep trying with
    # less room until it fits.
    while room >= 64:
        try:
            text = orjson.dumps(_record(exc, room)).decode()
            custom = None if builtin else config.serializer
            payload = Payload(text, PORTABLE) if custom is None else wrap(text, custom)
        except Exception as failure:
            # Leave out the exception's message, because the serializer that failed may exist to
            # encrypt it.
            ours = isinstance(failure, SerializationError)
            reason = "(the serializer failed)" if ours else "(could not be stored)"
            break
        if size_of(payload.text) <= limit:
            return payload
        room //= 4
    name, chain = _identity(exc)
    for record in (
        {"name": name, "message": reason, "classes": chain},
        {"name": name[:40], "message": ""},
    ):
        if len(data := orjson.dumps(record)) <= limit:
            return Payload(data.decode(), PORTABLE)
    return Payload("{}", PORTABLE)


def _record(exc: BaseException, room: int) -> Node:
    """Returns the JSON object for an exception, using roughly ``room`` bytes at most."""
    encoder = _ErrorEncoder(room // 2, room // 4)
    record = encoder.exception(exc, 0)
    attributes = record["attributes"]
    codes = (attributes.get(name) for name in ("code", "errno", "status_code"))
    record["code"] = next((code for code in codes if type(code) in (int, str)), None)
    record["data"] = None
    with suppress(Refusal):
        plain = Encoder(room // 8)
        data = plain.encode(vars(exc).get("data")) if "data" in attributes else None
        record["data"] = None if plain.used_tags else data
    record["traceback"] = clean_text(shorten(format_traceback(exc), min(room // 4, _MAX_TRACEBACK)))
    # HTTP clients put the whole URL in their messages, and other exceptions quote those.
    return cast(Node, http.scrubbed(record)) if http.involves_client(exc) else record


def _identity(exc: BaseException) -> tuple[str, list[str]]:
    """Returns the exception's name and the paths of its classes, the most specific first."""
    if origin := vars(exc).get(ORIGIN):
        return origin[0], origin[1]
    kinds = [cls for cls in type(exc).__mro__ if issubclass(cls, BaseException)]
    return type(exc).__name__, [clean_text(classes.name_of(cls)) for cls in kinds[:-1]]


def _signatures(exc: BaseException) -> dict[str, str]:
    """Signs the modules of the exception's actual classes.

    The names in ``ORIGIN`` are never signed, because they come from stored text.
    """
    modules = (cls.__module__ for cls in type(exc).__mro__ if issubclass(cls, BaseException))
    return {module: signature for module in modules if (signature := imports.sign(module))}


def _attributes(exc: BaseException) -> dict[str, Any]:
    """Returns the attributes to store, from the exception's slots and its ``__dict__``."""
    found = {}
    for cls in type(exc).__mro__:
        # A group's members are stored separately, and AttributeError.obj can be any object at all.
        if cls in (BaseExceptionGroup, AttributeError):
            continue
        for name, slot in vars(cls).items():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    # OSError prints a filename that is set to None, but not one left unset.
                    if (value := slot.__get__(exc)) is not None or cls.__module__ != "builtins":
                        found[name] = value
    if isinstance(exc, AttributeError):
        found["name"] = exc.name
    found.update(vars(exc))
    if isinstance(exc, HTTPError):
        # These belong to the open file that it wraps.
        for name in ("fp", "file", "delete", "_closer"):
            found.pop(name, None)
    if isinstance(exc, psycopg.Error):
        # The pickled state has the server's diagnostics as plain data, in place of libpq's result
        # object.
        with suppress(Exception):
            found.update(cast(Node, exc.__reduce__()[2]))
    return {
        name: value
        for name, value in found.items()
        if type(name) is str
        and name.isidentifier()
        and (name == "__notes__" or not name.startswith("__"))
    }


class _ErrorEncoder(Encoder):
    """An encoder that also accepts exceptions, and stores unsupported values as their text."""

    def __init__(self, room: int, longest_text: int) -> None:
        super().__init__(room, signed=True)
        self.longest_text = longest_text
        #: The exceptions that are being encoded, the outermost first.
        self.in_progress: list[BaseException] = []
        self.exceptions_left = _MAX_NESTED_EXCEPTIONS

    def exception(self, exc: BaseException, depth: int) -> Node:
        name, chain = _identity(exc)
        message = clean_text(shorten(message_of(exc), self.longest_text))
        if self.in_progress:
            self.spend(len(message) + sum(map(len, chain)) + 80)
        record: Node = {"name": name, "message": message, "classes": chain}
        if signatures := _signatures(exc):
            record["signatures"] = signatures
        # An exception uses more levels of JSON nesting than other values do.
        depth += 2
        self.in_progress.append(exc)
        try:
            if isinstance(exc, BaseExceptionGroup):
                record["title"] = self.attempt_or_text(exc.message, depth)
                record["members"] = self.those_that_fit(exc.exceptions, depth)
            elif chain[:1] == [PYDANTIC_ERROR] and hasattr(exc, "errors"):
                record["title"] = self.attempt_or_text(getattr(exc, "title", ""), depth)
                lines = exc.errors(include_url=False, include_input="input_value=" in message)
                record["members"] = self.those_that_fit(lines, depth)
            if not isinstance(exc, BaseExceptionGroup):
                record["args"] = [self.attempt_or_text(arg, depth) for arg in exc.args[:100]]
            nodes = {key: self.attribute(value, depth) for key, value in _attributes(exc).items()}
            kept = record["attributes"] = {k: n for k, n in nodes.items() if n is not _LEFT_OUT}
            if not_kept := {*nodes, *vars(exc).get(NOT_KEPT, ())} - kept.keys():
                record["not_kept"] = sorted(not_kept)[:100]
            if isinstance(exc, HTTPError):
                record["body"] = self.encode(http.urllib_body(exc, self.room))
            if exc.__cause__ is not None and not isinstance(exc.__cause__, StoredTraceback):
                record["causes"] = self.those_that_fit([exc.__cause__], depth)
        finally:
            self.in_progress.pop()
        return record

    def attempt(self, value: Any, depth: int) -> Any:
        """Encodes a value, or returns ``_LEFT_OUT`` if it cannot be stored."""
        room = self.room
        try:
            return self.encode(value, depth)
        except Exception:
            self.room = room
            return _LEFT_OUT

    def attempt_or_text(self, value: Any, depth: int) -> Any:
        node = self.attempt(value, depth)
        if node is _LEFT_OUT:
            node = clean_text(shorten(printed(value), self.longest_text))
        return node

    def those_that_fit(self, values: Any, depth: int) -> list[Any]:
        nodes = []
        for value in values:
            if (node := self.attempt(value, depth)) is _LEFT_OUT:
                break
            nodes.append(node)
        return nodes

    def attribute(self, value: Any, depth: int) -> Any:
        """Encodes an attribute, or leaves it out if its type is unsupported.

        Text in place of a whole attribute, such as a connection, would only mislead.
        """
        if issubclass(type(value), str | list | tuple | dict | BaseException) or http.tag_of(value):
            return self.attempt(value, depth)
        strict = Encoder(self.room, signed=True)
        try:
            node = strict.encode(value, depth)
        except Exception:
            return _LEFT_OUT
        self.room = strict.room
        return node

    def other(self, value: Any, depth: int) -> Any:
        if tag := http.tag_of(value):
            return self.tagged(tag, self.dictionary(http.fields_of(value, tag, self.room), depth))
        if not issubclass(type(value), BaseException):
            return super().other(value, depth)
        # Django's ValidationError contains itself, in its error_list.
        if value is self.in_progress[-1]:
            return self.tagged("self", None)
        self.exceptions_left -= 1
        if (
            self.exceptions_left < 0
            or depth + 3 >= MAX_DEPTH
            or any(value is e for e in self.in_progress)
        ):
            raise too_deep()
        return self.tagged("exception", self.exception(value, depth))

    def reference(self, value: Any, depth: int) -> Any:
        # A message may be formatted from it later, as ValidationError's are, in a body.
        count, node = len(self.instances), super().reference(value, depth)
        if len(self.instances) > count:
            node["text"] = clean_text(shorten(printed(value), 200))
            self.spend(len(node["text"]))
        return node

    def unknown(self, value: Any, depth: int) -> Any:
        return self.encode(shorten(printed(value), self.longest_text))
