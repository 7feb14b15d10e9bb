"""Chooses a form field for a parameter's type, and converts typed-in JSON to that type."""

import dataclasses
import json
import sys
import typing
from collections import abc
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, NamedTuple
from uuid import UUID

from django import forms
from django.apps import apps
from django.core.serializers.json import DjangoJSONEncoder
from django.db.models import Model, QuerySet
from django.utils.translation import gettext as _

from ..serialization.classes import is_pydantic_model
from ..serialization.text import shorten

#: Returns the instances of a model that a user may choose from.
Choices = Callable[[type[Model]], QuerySet[Any]]

_LISTS = {list: list, abc.Sequence: list, abc.Iterable: list, abc.Collection: list}
_COLLECTIONS = {**_LISTS, tuple: tuple, set: set, abc.Set: set, frozenset: frozenset}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)


class Type(NamedTuple):
    """A type is an annotation without its aliases and wrappers, and whether it allows None."""

    annotation: Any
    is_optional: bool = False


def resolve(annotation: Any, module: str) -> Any:
    """Evaluates an annotation that is, or contains, a string. If that fails, it is ``Any``.

    A name that is imported only under ``TYPE_CHECKING`` is looked up among the models and the types
    that have a field.
    """
    models = apps.get_models()
    names = [model.__name__ for model in models]
    plain: list[type] = [date, datetime, time, timedelta, Decimal, UUID]
    known = {kind.__name__: kind for kind in plain}
    known |= {model.__name__: model for model in models if names.count(model.__name__) == 1}
    holder = SimpleNamespace(__annotations__={"value": annotation})
    with suppress(Exception):
        return typing.get_type_hints(holder, known | vars(sys.modules[module]))["value"]
    return Any


def simplify(annotation: Any) -> Type:
    if typing.get_origin(annotation) in (UnionType, typing.Union):
        members = [member for member in typing.get_args(annotation) if member is not NoneType]
        inner = simplify(members[0]).annotation if len(members) == 1 else Any
        return Type(inner, NoneType in typing.get_args(annotation))
    # These are what a NewType and a "type" statement stand for.
    for attribute in ("__supertype__", "__value__"):
        if typing.get_origin(annotation) is None and hasattr(annotation, attribute):
            return simplify(getattr(annotation, attribute))
    is_anything = annotation is object or isinstance(annotation, typing.TypeVar)
    return Type(Any if is_anything else annotation)


def _is_subclass(annotation: Any, base: type) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, base)


class OneOfField(forms.TypedChoiceField):
    """This field takes a member of an enum, or one of a ``Literal``'s values."""

    def __init__(self, values: abc.Iterable[Any], **options: Any) -> None:
        by_text = {self.prepare_value(value): value for value in values}
        labels = [
            (text, getattr(value, "label", None) or getattr(value, "name", text))
            for text, value in by_text.items()
        ]
        choices = [("", "---------"), *labels]
        super().__init__(choices=choices, coerce=by_text.get, empty_value=None, **options)

    def prepare_value(self, value: Any) -> str:
        return "" if value is None else str(value.value if isinstance(value, Enum) else value)


def _picker(kind: str, format: str) -> forms.DateTimeInput:
    return forms.DateTimeInput({"type": kind, "step": "1"}, format)


def plain_field(annotation: Any, choices: Choices) -> Callable[..., forms.Field] | None:
    """Returns the field class for a type that is a single value, and None for any other."""
    if typing.get_origin(annotation) is Literal:
        return partial(OneOfField, typing.get_args(annotation))
    if _is_subclass(annotation, Enum):
        return partial(OneOfField, annotation)
    if _is_subclass(annotation, Model):
        if annotation is Model or annotation._meta.abstract or annotation._meta.is_composite_pk:
            return None
        # A select would list the whole table.
        missing = _("There is no %(name)s with this primary key.")
        return partial(
            forms.ModelChoiceField,
            choices(annotation),
            widget=forms.TextInput,
            error_messages={"invalid_choice": missing % {"name": annotation._meta.verbose_name}},
        )
    fields: dict[type, Callable[..., forms.Field]] = {
        str: partial(forms.CharField, strip=False),
        bool: forms.NullBooleanField,
        int: forms.IntegerField,
        float: forms.FloatField,
        Decimal: forms.DecimalField,
        UUID: forms.UUIDField,
        timedelta: forms.DurationField,
        date: partial(forms.DateField, widget=_picker("date", "%Y-%m-%d")),
        time: partial(forms.TimeField, widget=_picker("time", "%H:%M:%S")),
        datetime: partial(
            forms.DateTimeField, widget=_picker("datetime-local", "%Y-%m-%dT%H:%M:%S")
        ),
    }
    return fields.get(annotation) if isinstance(annotation, type) else None


def fits_json(annotation: Any) -> bool:
    """Returns whether ``from_json`` can make this type, judging by its outermost part."""
    kind = typing.get_origin(annotation) or annotation
    if kind is Any or kind in _COLLECTIONS or kind in _MAPPINGS or typing.is_typeddict(kind):
        return True
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or is_pydantic_model(kind))


def from_json(value: Any, annotation: Any, choices: Choices) -> Any:
    """Converts parsed JSON to the annotated type, or raises ``ValidationError``."""
    annotation, is_optional = simplify(annotation)
    kind, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    convert = partial(from_json, choices=choices)
    if kind is Any or (value is None and is_optional):
        return value
    if kind in (str, bool):
        if isinstance(value, kind):
            return value
    elif field := plain_field(annotation, choices):
        if isinstance(value, str | int | float):
            return field().clean(str(value))
    elif kind in _COLLECTIONS and isinstance(value, list):
        is_fixed = kind is tuple and parts and parts[-1] is not ...
        types = parts if is_fixed else [parts[0] if parts else Any] * len(value)
        if len(types) == len(value):
            return _build(_COLLECTIONS[kind], list(map(convert, value, types)))
    elif kind in _MAPPINGS and isinstance(value, dict):
        key_type, item_type = parts or (Any, Any)
        return {convert(key, key_type): convert(item, item_type) for key, item in value.items()}
    elif fits_json(kind) and isinstance(value, dict) and kind not in _COLLECTIONS:
        if is_pydantic_model(kind):
            return _build(kind.model_validate_json, json.dumps(value))
        # It is a dataclass or a TypedDict.
        hints = {
            name: resolve(hint, base.__module__)
            for base in reversed(kind.__mro__)
            for name, hint in getattr(base, "__annotations__", {}).items()
        }
        fields = {name: convert(item, hints.get(name, Any)) for name, item in value.items()}
        return _build(lambda fields: kind(**fields), fields)
    raise forms.ValidationError(
        _("%(value)s is not a valid %(type)s."),
        params={"value": shorten(json.dumps(value), 60), "type": name_of(annotation)},
    )


def _build(make: Callable[[Any], Any], value: Any) -> Any:
    try:
        return make(value)
    except (TypeError, ValueError) as error:
        raise forms.ValidationError(shorten(str(error), 500)) from None


def name_of(annotation: Any) -> str:
    """Returns a type as it would be written in code, such as "list[Order]"."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (UnionType, typing.Union):
        return " | ".join(map(name_of, parts))
    if parts:
        return f"{name_of(origin)}[{', '.join(map(name_of, parts))}]"
    if isinstance(annotation, list):  # These are the parameters of a Callable.
        return f"[{', '.join(map(name_of, annotation))}]"
    special: dict[Any, str] = {NoneType: "None", ...: "..."}
    return special.get(annotation) or getattr(annotation, "__name__", repr(annotation))


class Encoder(DjangoJSONEncoder):
    """This writes a value as the JSON from which ``from_json`` makes it again."""

    def default(self, o: Any) -> Any:
        if isinstance(o, Model | Enum):
            return o.pk if isinstance(o, Model) else o.value
        if isinstance(o, set | frozenset):
            return list(o)
        if dataclasses.is_dataclass(type(o)):
            return {field.name: getattr(o, field.name) for field in dataclasses.fields(o)}
        return o.model_dump(mode="json") if is_pydantic_model(type(o)) else super().default(o)
