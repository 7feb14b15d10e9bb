"""Rebuilds the exceptions that ``capture`` has stored.

An exception gets its original class if that can be loaded, and otherwise the nearest base class.
Its constructor is not called, since many constructors do not accept the exception's own ``args``.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any
from urllib.error import HTTPError

from ..errors import CodeChanged, RemoteError, SerializationError
from . import classes, http
from .capture import NOT_KEPT, ORIGIN, PYDANTIC_ERROR
from .decoder import Decoder
from .encoder import Node
from .formats import PORTABLE, REDACTED, explain, unwrap
from .text import clean_text, parse, text_of
from .tracebacks import StoredTraceback, message_of

_MESSAGE = "__dbos_message__"
_UNREADABLE = object()


@dataclass(frozen=True)
class ErrorRecord:
    """The text of a stored exception, for display."""

    name: str
    message: str
    traceback: str
    #: The dotted path of its class, or only its name if another client stored it.
    path: str = ""


def describe_error(text: str | None, format: str | None) -> ErrorRecord:
    """Reads a stored exception for display, without loading its class."""
    try:
        # What is left of a redacted error is plain JSON, with the name of its class.
        record = _read(text, PORTABLE if format == REDACTED else format)
    except SerializationError as exc:
        record = {"name": type(exc).__name__, "message": str(exc), "traceback": ""}
    chain = record.get("classes")
    path = text_of(chain[0]).replace(":", ".") if chain and type(chain) is list else record["name"]
    texts = record["name"], record["message"], record["traceback"], path
    return ErrorRecord(*map(clean_text, texts))


def load_error(text: str | None, format: str | None) -> Exception:
    """Returns the stored exception, or a ``SerializationError`` if the text cannot be read.

    It raises ``FieldRenamed`` if a value inside the exception has a renamed field, so that a replay
    blocks instead of continuing without that value.
    """
    try:
        record = _read(text, format)
    except SerializationError as unreadable:
        return unreadable
    try:
        exc = _rebuild(record)
    except classes.FieldRenamed:
        raise
    except Exception:
        exc = _remote(record)
    if record["traceback"]:
        first: Any = exc
        while first.__cause__ is not None:
            first = first.__cause__
        _set(first, "__cause__", StoredTraceback("\n" + record["traceback"].rstrip("\n")))
    return exc


def _read(text: str | None, format: str | None) -> Node:
    if text is None:
        raise SerializationError("No error was stored.")
    text = unwrap(text, format).text
    try:
        record = parse(text)
    except (ValueError, RecursionError) as exc:
        raise SerializationError(f"The stored error is corrupt ({explain(exc)}).") from None
    if type(record) is not dict:
        record = {"message": record}
    for key, default in (("name", "Error"), ("message", ""), ("traceback", "")):
        record[key] = default if record.get(key) is None else text_of(record[key])
    return record


def _remote(record: Node) -> RemoteError:
    """Returns the stand-in for an exception whose class cannot be rebuilt."""
    name, message = record["name"], record["message"]
    exc = RemoteError(f"{name}: {message}" if message else name)
    vars(exc).update(name=name, code=record.get("code"), data=record.get("data"))
    return exc


def _rebuild(record: Node) -> Exception:
    chain = record.get("classes") or []
    if "builtins:Exception" not in chain:
        return _remote(record)
    signatures = record.get("signatures", {})
    for name in chain:
        # If the class's module is gone, a base class is used instead.
        with suppress(CodeChanged):
            if classes.load(name, signatures.get(name.partition(":")[0])):
                break
    decoder = _ErrorDecoder()
    title, members = decoder.decode(record.get("title")), decoder.decode(record.get("members"))
    if chain[0] == PYDANTIC_ERROR:
        with suppress(Exception):
            return _pydantic_error(title, members, record["message"])
    for name in chain:
        cls = RemoteError if name == "builtins:Exception" != chain[0] else classes.find(name)
        if cls is not None and issubclass(cls, Exception):
            with suppress(TypeError, ValueError):
                exc = _allocate(cls, title, members)
                break
    else:
        return _remote(record)
    decoder.fill(exc, record)
    if name != chain[0]:
        vars(exc)[ORIGIN] = (record["name"], chain)
    if NOT_KEPT in vars(exc) or clean_text(message_of(exc)) != record["message"]:
        exc = _as_subclass(exc, record, title, members)
    if isinstance(exc, HTTPError):
        with suppress(Exception):
            http.reopen(exc, decoder.decode(record.get("body")))
    return exc


def _allocate(cls: type[Exception], title: Any, members: Any) -> Exception:
    """Creates an instance of the class without running any of its Python code."""
    if issubclass(cls, BaseExceptionGroup):
        group: Any = BaseExceptionGroup.__new__(cls, title, members)
        group.args = (title, members)
        return group  # type: ignore[no-any-return]
    # Only the built-in base class that determines the memory layout can create the instance, so try
    # each in turn.
    for base in cls.__mro__:
        if isinstance(new := vars(base).get("__new__"), BuiltinFunctionType):
            with suppress(TypeError):
                return new(cls)  # type: ignore[no-any-return]
    raise TypeError(f"{cls} cannot be made without its constructor")


def _as_subclass(exc: Exception, record: Node, title: Any, members: Any) -> Exception:
    """Copies the exception into a subclass that prints the stored message.

    The subclass also raises a helpful error when an attribute that was not stored is read.
    """
    try:
        cls: type = type(exc)
        twin = _allocate(_subclass(cls, vars(exc).get(NOT_KEPT, ())), title, members)
    except Exception:
        return exc
    origin = (record["name"], record["classes"])
    vars(twin).update(vars(exc), **{_MESSAGE: record["message"], ORIGIN: origin})
    _set(twin, "args", exc.args)
    _set(twin, "__cause__", exc.__cause__)
    for name in record.get("attributes", {}).keys() - vars(exc).keys():
        with suppress(AttributeError):
            _set(twin, name, object.__getattribute__(exc, name))
    return twin


class _NotKept:
    """A descriptor for an attribute that was not stored. It also hides the class's default."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, exc: object, cls: type) -> Any:
        raise http.not_kept(cls.__name__, self.name)


@lru_cache(maxsize=1024)
def _subclass(cls: type, not_kept: tuple[str, ...]) -> Any:
    namespace: dict[str, Any] = {
        **{name: _NotKept(name) for name in not_kept if not name.startswith("__")},
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__str__": lambda self: vars(self).get(_MESSAGE, ""),
    }
    return type(cls.__name__, (cls,), namespace)


def _set(exc: Exception, name: str, value: Any) -> None:
    """Sets an attribute without going through ``__setattr__`` or a property.

    A frozen dataclass would refuse the assignment, and stored text must not be able to run a
    setter.
    """
    if name in ("args", "__cause__"):
        vars(BaseException)[name].__set__(exc, value)
    elif isinstance(slot := getattr(type(exc), name, None), MemberDescriptorType):
        slot.__set__(exc, value)
    else:
        vars(exc)[name] = value


def _pydantic_error(title: str, lines: list[Node], message: str) -> Exception:
    """Rebuilds pydantic's ``ValidationError``, which only its own factory method can create."""
    cls: Any = classes.find(PYDANTIC_ERROR)
    custom: Any = classes.find("pydantic_core._pydantic_core:PydanticCustomError")
    source = "python"
    for line in lines:
        line.setdefault("input", None)
        # The wording of a built-in error depends on whether the input was JSON, so find the variant
        # that matches.
        for candidate in (source, "json"):
            with suppress(Exception):
                made = cls.from_exception_data(title, [line], candidate)
                if made.errors()[0]["msg"] == line["msg"]:
                    source = candidate
                    break
        else:
            line["type"] = custom(line["type"], line["msg"], line.get("ctx"))
    exc: Exception = cls.from_exception_data(title, lines, source, "input_value=" not in message)
    return exc


class _ErrorDecoder(Decoder):
    """A decoder for the parts of one exception. It leaves out a part whose class is gone."""

    exc: Exception

    def fill(self, exc: Exception, record: Node) -> None:
        self.exc = exc
        if not isinstance(exc, BaseExceptionGroup):
            _set(exc, "args", (record["message"],))
            if "args" in record and (args := self.part(record["args"])) is not _UNREADABLE:
                with suppress(TypeError):
                    _set(exc, "args", args)
        not_kept = list(record.get("not_kept", ()))
        for name, node in record.get("attributes", {}).items():
            if name == "__notes__" or not name.startswith("__"):
                if (value := self.part(node)) is _UNREADABLE:
                    not_kept.append(name)
                    continue
                with suppress(Exception):
                    _set(exc, name, value)
        if not_kept:
            vars(exc)[NOT_KEPT] = tuple(not_kept)
        for cause in self.decode(record.get("causes", [])):
            if cause is not exc:
                _set(exc, "__cause__", cause)

    def part(self, node: Any) -> Any:
        try:
            return self.decode(node)
        except classes.FieldRenamed:
            raise
        except Exception:
            return _UNREADABLE

    def tagged(self, tag: str, node: Node) -> Any:
        if tag in http.READERS:
            return http.READERS[tag](self.decode(node["value"]))
        if tag == "exception":
            return _rebuild(node["value"])
        return self.exc if tag == "self" else super().tagged(tag, node)
