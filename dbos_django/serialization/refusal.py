"""Builds the error messages that say why a value cannot be stored, and which part is at fault."""

import reprlib
from types import CoroutineType

from django.db.models import Manager, Model, QuerySet
from django.db.models.query import RawQuerySet

from .. import conf
from ..errors import SerializationError
from .formats import MAX_DEPTH
from .text import clean_text, shorten

QUERIES = (QuerySet, RawQuerySet, Manager)


class Refusal(Exception):
    """The internal exception for a part of a value that cannot be stored.

    Each container adds its key to the path as the exception passes through it. No path is tracked
    on the way down, which keeps the successful case fast.
    """

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.steps: list[tuple[int, str]] = []

    def within(self, container: object, step: str) -> "Refusal":
        self.steps.append((id(container), step))
        return self

    def at_key(self, container: object, key: object) -> "Refusal":
        readable = type(key) is str or (type(key) is int and key.bit_length() < 64)
        return self.within(container, f"[{reprlib.repr(key) if readable else '…'}]")

    def error(self, what: str) -> SerializationError:
        """Returns the public error, in whose message the path starts with ``what``."""
        path, reason = what, self.reason
        seen = set()
        for container, step in reversed(self.steps):
            if container in seen:
                reason = "it refers back to a value that contains it. Break the cycle."
                break
            seen.add(container)
            path += step
        path = path.replace("arguments['positionalArgs']", "args", 1)
        path = path.replace("arguments['namedArgs']", "kwargs", 1)
        return SerializationError(clean_text(f"Cannot store {shorten(path, 200)}: {reason}"))


def too_large() -> Refusal:
    return Refusal(
        f"the total size is over the limit of {conf.config().max_payload_bytes:,} bytes. Keep the "
        "data in a model or a file and pass its key, or raise DBOS['MAX_PAYLOAD_BYTES']."
    )


def too_deep() -> Refusal:
    return Refusal(f"it is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def unsupported(kind: type) -> Refusal:
    """Returns the refusal for an unsupported type, with advice that suits it.

    It takes the type and not the value, because even ``isinstance`` or ``repr`` on the value could
    run a query.
    """
    name = kind.__name__
    if issubclass(kind, Model):
        return Refusal(
            f"it is a model instance ({name}) that is unsaved or deleted. Only a reference to its "
            "row is stored, so save it first, or pass its values."
        )
    if issubclass(kind, QUERIES):
        return Refusal("it is a queryset or a manager. Pass its instances: list(queryset).")
    if name == "AnonymousUser":
        return Refusal("it is an anonymous user, who has no row. Pass None in that case.")
    if issubclass(kind, CoroutineType):
        return Refusal("it is a coroutine. Await it, and make any wrapper around it an async def.")
    if issubclass(kind, BaseException):
        return Refusal(f"it is an exception ({name}). Raise it, or store str() of it.")
    if name == "ndarray":
        return Refusal("it is a numpy array. Convert it with tolist(), or use register_type().")
    return Refusal(
        f"the type {name} is not supported. Convert it to plain data or a dataclass, "
        "or use register_type()."
    )
