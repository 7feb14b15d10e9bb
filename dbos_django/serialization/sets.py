"""Provides sets that iterate in the same order in every process. Stored sets are loaded as these.

A plain set's order depends on hashes, and the hashes of strings differ between processes. A body
that loops over one would make its calls in a different order on a replay.
"""

import heapq
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any

from django.db.models import Model

from . import classes


def sort_key(value: Any) -> tuple[Any, ...]:
    """Returns a key that orders values of any type.

    A class's name is used only to break ties, because a deploy may change it.
    """
    kind: type = type(value)
    if isinstance(value, Enum):
        return "enum", str(value.name), sort_key(value.value), kind.__name__
    if isinstance(value, str):
        return "str", str.__str__(value)
    if isinstance(value, int | float) and value == value:
        return "number", value
    if isinstance(value, tuple | list):
        return "sequence", [sort_key(item) for item in value]
    if isinstance(value, set | frozenset):
        members = set.__iter__(value) if isinstance(value, set) else frozenset.__iter__(value)
        return "set", sorted(map(sort_key, members))
    if isinstance(value, Mapping):
        return "mapping", sorted(map(sort_key, value.items()))
    if codec := classes.CODECS_BY_TYPE.get(kind):
        state = codec.write(value)
    elif classes.is_record(kind):
        state = [getattr(value, name, None) for name in classes.fields_of(kind)]
    elif isinstance(value, Model):
        state, kind = value.pk, value.__class__  # It may be a reference.
    elif classes.is_pydantic_model(kind) or repr(value) == object.__repr__(value):
        state = list(getattr(value, "__dict__", {}).values())
    else:
        state = repr(value) if isinstance(value, bytes) else str(value)
    return "object", sort_key(state), kind.__name__


def _returning_stable(method: Callable[..., Any]) -> Any:
    """Wraps a method that returns a new set, so that it returns a stable one."""

    def derive(self: Any, *others: Any) -> Any:
        result = method(self, *others)
        if result is NotImplemented:
            return result
        return StableSet(result) if isinstance(result, set) else StableFrozenSet(result)

    return derive


def _adding(method: Callable[..., Any]) -> Any:
    """Wraps a method that can add members, so that it discards the heap that ``pop`` uses."""

    def change(self: "StableSet", *others: Any) -> Any:
        self._heap = None
        return method(self, *others)

    return change


class StableSet(set[Any]):
    """A ``set`` that iterates and pops in sorted order, as do the sets that are derived from it."""

    #: A heap of the members, so that ``pop`` need not sort each time. It may still hold members
    #: that have been removed.
    _heap: list[tuple[Any, int, Any]] | None = None

    def __iter__(self) -> Iterator[Any]:
        size = len(self)
        for member in sorted(set.__iter__(self), key=sort_key):
            yield member
            if len(self) != size:
                raise RuntimeError("Set changed size during iteration")

    def __repr__(self) -> str:
        return f"{{{', '.join(map(repr, self))}}}" if self else "set()"

    def __reduce__(self) -> tuple[Any, ...]:
        return StableSet, (list(self),)

    def add(self, member: Any) -> None:
        if self._heap is not None and member not in self:
            heapq.heappush(self._heap, (sort_key(member), id(member), member))
        super().add(member)

    def pop(self) -> Any:
        if self._heap is None:
            self._heap = [(sort_key(member), id(member), member) for member in set.__iter__(self)]
            heapq.heapify(self._heap)
        while self._heap:
            member = heapq.heappop(self._heap)[2]
            if member in self:
                self.remove(member)
                return member
        return super().pop()


class StableFrozenSet(frozenset[Any]):
    """A ``frozenset`` that iterates in sorted order, as do the sets that are derived from it."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(frozenset.__iter__(self), key=sort_key))

    def __repr__(self) -> str:
        return f"frozenset({{{', '.join(map(repr, self))}}})" if self else "frozenset()"

    def __reduce__(self) -> tuple[Any, ...]:
        return StableFrozenSet, (list(self),)


# The built-in methods return plain sets, whatever subclass they are called on.
_DERIVING = (
    *("copy", "union", "intersection", "difference", "symmetric_difference"),
    *(f"__{side}{operator}__" for side in ("", "r") for operator in ("or", "and", "sub", "xor")),
)
for _name in _DERIVING:
    setattr(StableSet, _name, _returning_stable(getattr(set, _name)))
    setattr(StableFrozenSet, _name, _returning_stable(getattr(frozenset, _name)))
for _name in ("update", "symmetric_difference_update", "__ior__", "__ixor__"):
    setattr(StableSet, _name, _adding(getattr(set, _name)))
