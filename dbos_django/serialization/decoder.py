"""Converts parsed JSON with tags back to Python values. It is the reverse of ``encoder``."""

from collections import Counter, OrderedDict, defaultdict
from datetime import datetime, time
from enum import Enum, Flag
from typing import Any
from zoneinfo import ZoneInfo

from django.utils.safestring import SafeString

from ..errors import CodeChanged
from . import classes, library, references
from .encoder import Node
from .formats import TAG
from .scalars import DEFAULT_FACTORIES, SCALARS
from .sets import StableFrozenSet, StableSet

_READERS = {codec.tag: codec.read for codec in SCALARS.values()}
_COLLECTIONS = {"tuple": tuple, "set": StableSet, "frozenset": StableFrozenSet}
_CONTAINERS = frozenset((list, dict))


class Decoder:
    """A converter from tagged JSON to Python values."""

    def decode(self, node: Any) -> Any:
        """Decodes a tree in place, since most of it is usually plain JSON that needs no copy."""
        kind = type(node)
        if kind is dict:
            return self.tagged(node[TAG], node) if TAG in node else self.fields(node)
        if kind is list:
            for index, item in enumerate(node):
                if type(item) in _CONTAINERS:
                    node[index] = self.decode(item)
        return node

    def fields(self, node: Node) -> Node:
        for name, item in node.items():
            if type(item) in _CONTAINERS:
                node[name] = self.decode(item)
        return node

    def pairs(self, nodes: list[Any]) -> dict[Any, Any]:
        items = iter(self.decode(nodes))
        return dict(zip(items, items, strict=True))

    def tagged(self, tag: str, node: Node) -> Any:
        value = node["value"]
        if tag in _READERS:
            return _READERS[tag](value)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.decode(value))
        match tag:
            case "datetime":
                return _in_zone(datetime.fromisoformat(value), node)
            case "time":
                return _in_zone(time.fromisoformat(value), node)
            case "dict":
                return self.pairs(value)
            case "model":
                key = self.decode(value)
                return references.read(node["class"], key, node["database"], node.get("text"))
            case "dataclass":
                cls = classes.require(node, tag, classes.is_record)
                others = self.fields(node.get("attributes", {}))
                return classes.restore_dataclass(cls, self.fields(value), others)
            case "enum":
                return _enum_member(node, self.decode(value))
            case "namedtuple":
                cls = classes.require(node, tag, classes.is_namedtuple)
                return classes.restore_namedtuple(cls, self.fields(value))
            case "pydantic":
                cls = classes.require(node, "pydantic model", classes.is_pydantic_model)
                unset, extra = node.get("unset", []), node.get("extra")
                return classes.restore_model(cls, self.fields(value), unset, extra)
            case "url":
                return classes.require(node, "URL type", classes.is_pydantic_url)(value)
            case "ordereddict":
                return OrderedDict(self.pairs(value))
            case "counter":
                return Counter(self.pairs(value))
            case "defaultdict":
                factory = node["factory"] and DEFAULT_FACTORIES[node["factory"]]
                return defaultdict(factory, self.pairs(value))
            case "safestring":
                return SafeString(self.decode(value))
            case "registered":
                if codec := classes.CODECS_BY_NAME.get(node["class"]):
                    return codec.read(self.decode(value))
                raise CodeChanged(
                    f"The stored value needs the type {node['class'][:200]!r}. "
                    "Call register_type() for it at start-up."
                )
        if codec := library.BY_TAG.get(tag):
            return codec.read(self.decode(value))
        raise ValueError(f"unknown tag {tag!r}")


def _in_zone(moment: datetime | time, node: Node) -> datetime | time:
    if "zone" in node:
        moment = moment.replace(tzinfo=ZoneInfo(node["zone"]))
    return moment.replace(fold=1) if "fold" in node else moment


def _enum_member(node: Node, stored: Any) -> Any:
    cls = classes.require(node, "enum", lambda found: issubclass(found, Enum))
    if issubclass(cls, Flag):
        return cls(stored)
    if stored not in cls.__members__:
        raise CodeChanged(
            f"The stored {cls.__qualname__}.{stored[:200]} no longer exists. "
            "Keep the old name as an alias."
        )
    return cls.__members__[stored]
