"""Handles a project's own classes: names them, finds them again, and restores their instances."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from django.utils.functional import Promise, cached_property

from ..errors import CodeChanged, InvalidArgument, SerializationError
from .imports import import_if_signed
from .refusal import Refusal
from .scalars import Codec

T = TypeVar("T")

CODECS_BY_TYPE: dict[type, Codec] = {}
CODECS_BY_NAME: dict[str, Codec] = {}

#: With ``cache_hash=True``, the constructor of an attrs class sets this attribute to None.
_ATTRS_HASH = "_attrs_cached_hash"


class FieldRenamed(CodeChanged):
    """A stored value has a field that seems to have been renamed in its class."""


def register_type(
    cls: type[T], name: str, *, encode: Callable[[T], Any], decode: Callable[[Any], T]
) -> None:
    """Makes instances of exactly ``cls`` storable, by way of ``encode`` and ``decode``.

    ``name`` is stored with each value, so it must never change.
    """
    codec = CODECS_BY_NAME.get(name)
    if codec is not None and CODECS_BY_TYPE.get(cls) is not codec:
        raise InvalidArgument(f"Another type is registered as {name!r}. Choose another name.")
    CODECS_BY_TYPE[cls] = CODECS_BY_NAME[name] = Codec(name, encode, decode)


#: The stored names of this package's classes that use ``stored_in``, mapped in both directions.
_STORED_NAMES: dict[type, str] = {}
_STORED_CLASSES: dict[str, type] = {}


def stored_in(module: str) -> Callable[[type[T]], type[T]]:
    """Returns a class decorator that sets the module under which the class is stored.

    It keeps the stored name the same when the class moves. ``module`` need not exist any more.
    """

    def register(cls: type[T]) -> type[T]:
        name = _STORED_NAMES[cls] = f"{module}:{cls.__qualname__}"
        _STORED_CLASSES[name] = cls
        return cls

    return register


def name_of(cls: type) -> str:
    """Returns the name under which a class is stored, in the form ``module:qualname``."""
    return _STORED_NAMES.get(cls) or f"{cls.__module__}:{cls.__qualname__}"


def find(name: str) -> type | None:
    """Returns the class with this stored name if it is loaded, or else None.

    It reads ``__dict__`` directly, because ``getattr`` could run a property or a module's lazy
    import.
    """
    if name in _STORED_CLASSES:
        return _STORED_CLASSES[name]
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        # Django creates this class on first use, which may not have happened yet in this process.
        if part == "RelatedObjectDoesNotExist" and type(found).__module__.startswith("django.db."):
            found = getattr(found, part, None)
            continue
        try:
            found = object.__getattribute__(found, "__dict__").get(part)
        except AttributeError:
            return None
    return found if issubclass(type(found), type) else None  # type: ignore[return-value]


def is_findable(cls: type) -> bool:
    return find(name_of(cls)) is cls


def findable_name(cls: type) -> str:
    """Returns a class's stored name, and refuses a class that ``find`` could not find by it."""
    name = name_of(cls)
    if find(name) is not cls:
        raise Refusal(
            f"its class could not be found again as {name}. "
            "Define it at the top level of a module, under that name."
        )
    return name


def load(name: str, signature: object) -> type | None:
    """Does the same as ``find``, but imports the class's module if the signature allows it."""
    if (cls := find(name)) is not None:
        return cls
    import_if_signed(name.partition(":")[0], signature)
    return find(name)


def require(node: dict[str, Any], kind: str, is_kind: Callable[[type], bool]) -> Any:
    """Returns the class that a stored value names, or raises ``CodeChanged``."""
    name = node["class"]
    cls = load(name, node.get("signature"))
    if cls is None or not is_kind(cls):
        raise CodeChanged(
            f"The stored value needs the {kind} {name[:200]}, which is not loaded. Import its "
            "module at start-up. If it was moved or renamed, keep the old name as an alias."
        )
    return cls


def is_lazy_text(cls: type) -> bool:
    """Returns whether this is the class of a lazy string, such as ``gettext_lazy`` returns."""
    return issubclass(cls, Promise) and hasattr(cls, "casefold")


def is_record(cls: type) -> bool:
    """Returns whether this is a dataclass or an attrs class, which are stored in the same way."""
    return dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")


def is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_field_defaults")


def is_pydantic_model(cls: type) -> bool:
    module = sys.modules.get("pydantic.main")
    return module is not None and issubclass(cls, module.BaseModel)


def is_pydantic_url(cls: type) -> bool:
    module = sys.modules.get("pydantic.networks")
    return module is not None and issubclass(cls, module.AnyUrl)


@functools.lru_cache(maxsize=1024)
def fields_of(cls: type) -> dict[str, dataclasses.Field[Any]]:
    """Returns a record's fields. Those of an attrs class are described as a dataclass's are."""
    if dataclasses.is_dataclass(cls):
        return {field.name: field for field in dataclasses.fields(cls)}
    attr, fields = sys.modules["attr"], {}
    for field in attr.fields(cls):
        options = {"init": field.init}
        if isinstance(field.default, attr.Factory):
            if not field.default.takes_self:
                options["default_factory"] = field.default.factory
        elif field.default is not attr.NOTHING:
            options["default"] = field.default
        fields[field.name] = dataclasses.field(**options)
    return fields


def other_attributes(instance: object) -> dict[str, Any]:
    """Returns a dataclass's attributes that are not fields, usually set by ``__post_init__``."""
    cls: type = type(instance)
    fields = fields_of(cls)
    caches = (functools.cached_property, cached_property)
    return {
        name: value
        for name, value in getattr(instance, "__dict__", {}).items()
        if name not in fields
        and not name.startswith(("__", _ATTRS_HASH))
        and not isinstance(getattr(cls, name, None), caches)
    }


def restore_dataclass(cls: type, stored: dict[str, Any], others: dict[str, Any]) -> Any:
    """Rebuilds a dataclass without its constructor, so ``__post_init__`` is not applied twice."""
    instance: Any = object.__new__(cls)
    fields = fields_of(cls)
    if gone := stored.keys() - fields.keys():
        # A field that the constructor does not take may simply never have been set.
        absent = fields.keys() - stored.keys() - others.keys()
        _refuse_rename(cls, gone, [name for name in absent if fields[name].init])
    for name, field in fields.items():
        if name in stored:
            object.__setattr__(instance, name, stored[name])
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(instance, name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(instance, name, field.default_factory())
        elif field.init:
            raise _missing_field(cls, name)
    if others and hasattr(instance, "__dict__"):
        vars(instance).update(others)
    if _ATTRS_HASH in getattr(getattr(cls.__hash__, "__code__", None), "co_names", ()):
        object.__setattr__(instance, _ATTRS_HASH, None)
    return instance


def restore_namedtuple(cls: Any, stored: dict[str, Any]) -> Any:
    _refuse_rename(cls, stored.keys() - cls._fields, cls._fields - stored.keys())
    values = cls._field_defaults | stored
    for name in cls._fields:
        if name not in values:
            raise _missing_field(cls, name)
    return tuple.__new__(cls, [values[name] for name in cls._fields])


def restore_model(
    cls: Any, stored: dict[str, Any], unset: list[str], extra: list[str] | None
) -> Any:
    """Rebuilds a pydantic model without validation, so that no validator is applied twice."""
    fields = cls.model_fields
    if extra is None:
        # The stored text does not list the extra fields, so any unknown name may have been one.
        extra = list(stored) if cls.model_config.get("extra") == "allow" else []
    _refuse_rename(cls, stored.keys() - fields.keys() - set(extra), fields.keys() - stored.keys())
    for name, field in fields.items():
        if name not in stored and field.is_required():
            raise _missing_field(cls, name)
    if cls.model_config.get("extra") != "allow":
        stored = {name: value for name, value in stored.items() if name in fields}
    instance = cls.model_construct(_fields_set=stored.keys() - unset, **stored)
    # model_construct() prefers aliases, and one field's alias can be another's name.
    vars(instance).update({name: stored[name] for name in fields if name in stored})
    return instance


def _refuse_rename(cls: type, gone: Iterable[str], new: Iterable[str]) -> None:
    """Raises if one field has gone and another is new, since a rename would lose the value."""
    old_names, new_names = (", ".join(map(repr, sorted(names)))[:200] for names in (gone, new))
    if old_names and new_names:
        raise FieldRenamed(
            f"The stored {cls.__qualname__} has the field {old_names}, which the class lacks, and "
            f"lacks its field {new_names}. A renamed field would lose its value. Keep the old "
            "field in the class while stored values have it."
        )


def _missing_field(cls: type, name: str) -> SerializationError:
    return CodeChanged(
        f"The stored {cls.__qualname__} has no field {name!r}. Give the new field a default."
    )
