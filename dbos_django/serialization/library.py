"""Defines how to store the less common value types of the standard library, Django and psycopg.

A codec here writes any storable value, which the encoder then encodes. These types are looked up
after the registered ones, so that ``register_type`` can replace any of them.
"""

import ipaddress
import re
import sys
from array import array
from collections import ChainMap, UserDict, UserList, UserString, deque, namedtuple
from collections.abc import ItemsView, KeysView, ValuesView
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from importlib import import_module
from pathlib import Path, PurePosixPath, PureWindowsPath
from time import struct_time
from types import MappingProxyType, SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from django.apps import apps
from django.core.exceptions import FieldDoesNotExist
from django.db.models.fields.files import FieldFile
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict
from psycopg.types.range import Range

from ..errors import CodeChanged
from .scalars import Codec


def _write_offset(zone: timezone) -> tuple[Any, ...]:
    offset, name = zone.utcoffset(None), zone.tzname(None)
    return (offset,) if name == timezone(offset).tzname(None) else (offset, name)


def _write_file(file: FieldFile) -> tuple[str, str, str | None]:
    return file.field.model._meta.label_lower, file.field.name, file.name


def _read_file(stored: tuple[str, str, str | None]) -> Any:
    """Returns a file that can be opened in its field's storage, but belongs to no instance."""
    label, field_name, name = stored
    try:
        field: Any = apps.get_model(label)._meta.get_field(field_name)
    except (LookupError, FieldDoesNotExist):
        raise CodeChanged(
            f"The stored file needs the field {label[:200]}.{field_name[:200]}, which is gone."
        ) from None
    return field.attr_class(None, field, name)


def _read_query(lists: dict[str, list[Any]]) -> QueryDict:
    query = QueryDict(mutable=True)
    for key, values in lists.items():
        query.setlist(key, values)
    return query


@lru_cache(maxsize=1024)
def _row_class(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)


#: The codec for a named tuple whose class could not be found again, such as a row of
#: ``values_list(named=True)``. It is read as a new class with the same fields.
ROW = Codec(
    "row",
    lambda row: (type(row).__name__, row._fields, list(row)),
    lambda stored: _row_class(*stored[:2])._make(stored[2]),
)
_GEOMETRY = Codec(
    "geometry",
    lambda shape: shape.hexewkb.decode(),
    lambda text: import_module("django.contrib.gis.geos").GEOSGeometry(text),
)
_ADDRESSES = (
    *(ipaddress.IPv4Interface, ipaddress.IPv4Address, ipaddress.IPv4Network),
    *(ipaddress.IPv6Interface, ipaddress.IPv6Address, ipaddress.IPv6Network),
)

#: A value gets the codec of the first of these classes that it is an instance of.
_CODECS: dict[type, Codec] = {
    # Every system reads forward slashes, so a path that Windows has stored means the same on Linux.
    Path: Codec("path", Path.as_posix, Path),
    PurePosixPath: Codec("posixpath", str, PurePosixPath),
    PureWindowsPath: Codec("windowspath", str, PureWindowsPath),
    complex: Codec("complex", lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    Fraction: Codec("fraction", lambda q: [q.numerator, q.denominator], lambda p: Fraction(*p)),
    range: Codec("range", lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    slice: Codec("slice", lambda s: [s.start, s.stop, s.step], lambda parts: slice(*parts)),
    deque: Codec("deque", lambda d: [list(d), d.maxlen], lambda parts: deque(*parts)),
    array: Codec("array", lambda a: [a.typecode, a.tolist()], lambda parts: array(*parts)),
    SimpleNamespace: Codec("namespace", vars, lambda names: SimpleNamespace(**names)),
    MappingProxyType: Codec("mappingproxy", dict, MappingProxyType),
    ChainMap: Codec("chainmap", lambda chain: chain.maps, lambda maps: ChainMap(*maps)),
    re.Pattern: Codec("pattern", lambda p: [p.pattern, p.flags], lambda p: re.compile(*p)),
    ZoneInfo: Codec("zone", lambda zone: zone.key, ZoneInfo),
    timezone: Codec("offset", _write_offset, lambda parts: timezone(*parts)),
    struct_time: Codec("struct_time", lambda t: [*t, t.tm_zone, t.tm_gmtoff], struct_time),
    **{kind: Codec(kind.__name__.lower(), str, kind) for kind in _ADDRESSES},
    FieldFile: Codec("file", _write_file, _read_file),
    # As a plain dict, each of these two would keep only the last value of a key.
    QueryDict: Codec("querydict", lambda query: dict(query.lists()), _read_query),
    MultiValueDict: Codec("multidict", lambda values: dict(values.lists()), MultiValueDict),
    Range: Codec(
        "pgrange", lambda r: [r.lower, r.upper, r.bounds or "[)", r.isempty], lambda p: Range(*p)
    ),
}
BY_TAG = {codec.tag: codec for codec in (*_CODECS.values(), ROW, _GEOMETRY)}


def codec_for(kind: type) -> Codec | None:
    geos = sys.modules.get("django.contrib.gis.geos")
    if geos is not None and issubclass(kind, geos.GEOSGeometry):
        return _GEOMETRY
    return next((codec for base, codec in _CODECS.items() if issubclass(kind, base)), None)


#: Each converts an instance of a subclass, or of a close relative, to a type that is stored.
_TO_BASE: dict[Any, Any] = {
    # A subclass may override the conversions, so these three use the base type's, as JSON does.
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes | bytearray | memoryview: lambda data: bytes(memoryview(data)),
    dict | UserDict: lambda mapping: dict(mapping.items()),
    list | UserList | KeysView | ValuesView | ItemsView: list,
    tuple: tuple,
    set: set,
    frozenset: frozenset,
    UserString: str,
    Decimal: Decimal,
    UUID: lambda value: UUID(int=value.int),
    datetime: lambda value: datetime.combine(datetime.date(value), datetime.timetz(value)),
    date: lambda value: date(value.year, value.month, value.day),
    time: lambda t: time(t.hour, t.minute, t.second, t.microsecond, t.tzinfo, fold=t.fold),
    timedelta: lambda span: timedelta(span.days, span.seconds, span.microseconds),
}


def as_base_type(value: Any) -> Any:
    """Returns a value as the built-in type that it extends, or else the value itself."""
    kind = type(value)
    for base, convert in _TO_BASE.items():
        if issubclass(kind, base):
            return convert(value)
    numpy = sys.modules.get("numpy")
    # A timedelta64 is one of numpy's integers, and as a number it would lose its unit.
    if numpy and issubclass(kind, numpy.number | numpy.bool_) and kind is not numpy.timedelta64:
        return float(value) if issubclass(kind, numpy.floating) else value.item()
    return value
