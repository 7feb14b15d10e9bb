"""Converts Python values to JSON values, and tags those that JSON has no type for.

For example, ``Decimal("1.5")`` becomes ``{"__dbos__": "decimal", "value": "1.5"}``.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime, time
from enum import Enum, Flag
from typing import Any
from zoneinfo import ZoneInfo

import orjson
from django.core.exceptions import SynchronousOnlyOperation
from django.db.models import Model
from django.utils.functional import LazyObject
from django.utils.safestring import SafeString

from . import classes, imports, library, references
from .formats import MAX_DEPTH, TAG
from .references import ModelReference
from .refusal import Refusal, too_deep, too_large, unsupported
from .scalars import DEFAULT_FACTORIES, SCALARS
from .sets import StableFrozenSet, StableSet
from .text import has_surrogates

Node = dict[str, Any]

SMALLEST_INT, LARGEST_INT = -(2**63), 2**63 - 1

# The encoding of a part larger than this is cached. A value that refers to one part a billion times
# is then refused as too large at once, without being expanded.
WORTH_REMEMBERING = 2048

_SETS: dict[type, str] = {
    set: "set",
    StableSet: "set",
    frozenset: "frozenset",
    StableFrozenSet: "frozenset",
}
_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordereddict", Counter: "counter"}


class Encoder:
    """A converter from one Python value to tagged JSON.

    ``room`` is how many bytes are left of the size limit. Each part subtracts the least that it can
    take up as text, so an oversized value is refused early.
    """

    def __init__(self, room: int, *, signed: bool = False) -> None:
        self.room = room
        #: Whether to sign the classes' modules, so that a reader may import them. See ``imports``.
        self.signed = signed
        self.used_tags = False
        self.used_classes = False
        #: The model instances and the references that it has met.
        self.instances: list[Model] = []
        # The cache of large parts, by id() and depth. Each entry keeps its value alive, so the id
        # cannot be reused.
        self.large: dict[tuple[int, int], tuple[object, Any, int]] = {}

    def encode(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is str:
            self.room -= len(value) + 2
            if self.room < 0:
                raise too_large()
            return value if value.isascii() else self.unicode(value)
        if (
            (kind is int and SMALLEST_INT <= value <= LARGEST_INT)
            # Subtracting gives NaN for NaN and the infinities, which JSON lacks.
            or (kind is float and value - value == 0)
            or kind is bool
            or value is None
        ):
            self.room -= 1
            return value
        if kind in SCALARS:
            return self.scalar(value)
        if kind is datetime or kind is time:
            return self.moment(value)
        if depth >= MAX_DEPTH:
            raise too_deep()
        if self.large and (known := self.large.get((id(value), depth))):
            self.spend(known[2])
            return known[1]
        before = self.room
        node: Any
        if kind is list:
            node = self.items(value, depth + 1)
        elif kind is dict:
            node = self.dictionary(value, depth + 1)
        else:
            node = self.other(value, depth + 1)
        if before - self.room > WORTH_REMEMBERING:
            self.large[id(value), depth] = (value, node, before - self.room)
        return node

    def spend(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise too_large()

    def tagged(self, tag: str, value: Any) -> Node:
        self.used_tags = True
        self.spend(len(tag) + 24)
        return {TAG: tag, "value": value}

    def instance(self, tag: str, name: str, value: Any) -> Node:
        """Returns the tagged value for an instance of the class that is stored as ``name``."""
        self.used_tags = self.used_classes = True
        self.spend(len(tag) + len(name) + 35)
        node = {TAG: tag, "class": name, "value": value}
        is_signed = self.signed and tag != "registered"
        if is_signed and (signature := imports.sign(name.partition(":")[0])):
            self.spend(len(signature) + 15)
            node["signature"] = signature
        return node

    def unicode(self, text: str) -> Any:
        if has_surrogates(text):
            return self.tagged("str", SCALARS[str].write(text))
        return text

    def scalar(self, value: Any) -> Node:
        kind = type(value)
        if kind is bytes or kind is bytearray:
            self.spend(len(value) * 4 // 3)
        elif kind is int:
            self.spend(value.bit_length() // 4)
        tag, write, _ = SCALARS[kind]
        written = write(value)
        if tag == "decimal":
            self.spend(len(written))
        return self.tagged(tag, written)

    def moment(self, value: datetime | time) -> Node:
        node = self.tagged(type(value).__name__, value.isoformat())
        if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
            node["zone"] = value.tzinfo.key
        if value.fold:
            node["fold"] = 1
        return node

    def items(self, values: Any, depth: int) -> list[Any]:
        self.spend(len(values) + 1)
        encode, nodes = self.encode, []
        try:
            for item in values:
                nodes.append(encode(item, depth))  # noqa: PERF401 (a refusal needs the count)
        except Refusal as refusal:
            raise refusal.at_key(values, len(nodes)) from None
        return nodes

    def dictionary(self, mapping: dict[Any, Any], depth: int) -> Node:
        size = 1
        for key in mapping:
            if type(key) is not str or key == TAG or (not key.isascii() and has_surrogates(key)):
                return self.tagged("dict", self.pairs(mapping, depth))
            size += len(key) + 4
        self.spend(size)
        encode, node = self.encode, {}
        try:
            for key, item in mapping.items():
                node[key] = encode(item, depth)
        except Refusal as refusal:
            raise refusal.at_key(mapping, key) from None
        return node

    def pairs(self, mapping: Mapping[Any, Any], depth: int) -> list[Any]:
        """Encodes keys and values alternately in one list, which saves a level of JSON nesting."""
        self.spend(2 * len(mapping))
        nodes: list[Any] = []
        try:
            for key, item in mapping.items():
                nodes += (self.encode(key, depth), self.encode(item, depth))
        except Refusal as refusal:
            raise refusal.at_key(mapping, key) from None
        return nodes

    def fields(self, owner: object, fields: Iterable[tuple[str, Any]], depth: int) -> Node:
        node = {}
        try:
            for name, item in fields:
                self.room -= len(name) + 4
                node[name] = self.encode(item, depth)
        except Refusal as refusal:
            raise refusal.within(owner, f".{name}") from None
        return node

    def other(self, value: Any, depth: int) -> Any:
        """Encodes anything that is not a scalar, a list or a dict."""
        kind: type = type(value)
        if kind is tuple:
            return self.tagged("tuple", self.items(value, depth))
        if kind in _SETS:
            # Sorted, so that equal sets have the same text in every process.
            return self.tagged(_SETS[kind], sorted(self.items(value, depth), key=orjson.dumps))
        if kind in _MAPPINGS:
            return self.tagged(_MAPPINGS[kind], self.pairs(value, depth))
        if codec := classes.CODECS_BY_TYPE.get(kind):
            return self.instance("registered", codec.tag, self.encode(codec.write(value), depth))
        if issubclass(kind, Model | ModelReference | LazyObject):
            return self.reference(value, depth)
        # A class that could not be found again is stored as its base type, if it has one.
        if issubclass(kind, Enum) and (
            classes.is_findable(kind) or not issubclass(kind, str | int | float)
        ):
            member = self.encode(value.value if issubclass(kind, Flag) else value.name)
            return self.instance("enum", classes.findable_name(kind), member)
        if classes.is_record(kind):
            return self.dataclass(value, depth)
        if classes.is_namedtuple(kind) and classes.is_findable(kind):
            name = classes.findable_name(kind)
            fields = self.fields(value, zip(value._fields, value, strict=True), depth)
            return self.instance("namedtuple", name, fields)
        if classes.is_pydantic_model(kind):
            return self.model(value, depth)
        if classes.is_pydantic_url(kind):
            return self.instance("url", classes.findable_name(kind), self.encode(str(value)))
        if kind is defaultdict and (factory := _factory_name(value)) != "":
            return self.tagged("defaultdict", self.pairs(value, depth)) | {"factory": factory}
        if kind is SafeString:
            return self.tagged("safestring", self.encode(str.__str__(value)))
        if classes.is_lazy_text(kind):
            return self.encode(str(value), depth - 1)
        if codec := library.ROW if classes.is_namedtuple(kind) else library.codec_for(kind):
            self.used_classes = True  # Only reading it back shows that it can be.
            return self.tagged(codec.tag, self.encode(codec.write(value), depth))
        if (plain := library.as_base_type(value)) is not value:
            return self.encode(plain, depth - 1)
        return self.unknown(value, depth)

    def unknown(self, value: Any, depth: int) -> Any:
        """Handles a value of an unsupported type. The encoder for exceptions overrides this."""
        raise unsupported(value.__class__ if issubclass(type(value), LazyObject) else type(value))

    def reference(self, value: Any, depth: int) -> Any:
        """Encodes a model instance, which may be inside a lazy object such as ``request.user``."""
        try:
            is_instance = isinstance(value, Model)
        except SynchronousOnlyOperation:
            raise Refusal(
                "it is a lazy object that async code cannot evaluate. For request.user, pass "
                "`await request.auser()`."
            ) from None
        if not is_instance or not references.is_saved(value):
            return self.unknown(value, depth)
        label, key, database = references.write(value)
        self.instances.append(value)
        self.spend(len(label) + len(database) + 25)
        node = self.tagged("model", self.encode(key, depth - 1))
        return {TAG: "model", "class": label, "value": node["value"], "database": database}

    def dataclass(self, value: Any, depth: int) -> Node:
        kind: type = type(value)
        name = classes.findable_name(kind)
        fields = [(n, getattr(value, n)) for n in classes.fields_of(kind) if hasattr(value, n)]
        node = self.instance("dataclass", name, self.fields(value, fields, depth))
        if others := classes.other_attributes(value):
            node["attributes"] = self.fields(value, others.items(), depth)
        return node

    def model(self, value: Any, depth: int) -> Node:
        # A generic model such as Page[int] cannot be found by name. Store it as Page, to which it
        # compares equal.
        cls: Any = value.__pydantic_generic_metadata__["origin"] or type(value)
        name = classes.findable_name(cls)
        state = {n: vars(value)[n] for n in cls.model_fields if n in vars(value)}
        state.update(value.model_extra or {})
        node = self.instance("pydantic", name, self.fields(value, state.items(), depth))
        if unset := state.keys() - value.model_fields_set:
            node["unset"] = sorted(unset)
        if value.model_extra is not None:
            node["extra"] = list(value.model_extra)
        return node


def _factory_name(value: defaultdict[Any, Any]) -> str | None:
    """Returns the stored name of a ``defaultdict``'s factory, which is "" if it has none."""
    name = getattr(value.default_factory, "__name__", None)
    return name if DEFAULT_FACTORIES.get(name or "") is value.default_factory else ""
