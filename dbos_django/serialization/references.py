"""Stores a model instance as a *reference*: its model's label, its primary key and its database.

Reading a stored reference makes no query, and gives a ``ModelReference``. A workflow's body works
with those. ``instances`` replaces them with real instances for steps and for code outside
workflows.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from django.apps import apps
from django.db import connections, router
from django.db.models import Field, ForeignObjectRel, Model
from django.db.models.base import ModelState
from django.utils.connection import ConnectionDoesNotExist
from django.utils.functional import cached_property

from ..errors import CodeChanged, UsageError
from .refusal import Refusal

#: These methods use an instance's fields or its row directly, so a body cannot call them.
_ROW_METHODS = frozenset(
    prefix + name for prefix in ("", "a") for name in ("save", "delete", "refresh_from_db")
)
_MISSING = object()


class Row(NamedTuple):
    """A row is what a reference points at."""

    model: type[Model]
    pk: Any
    database: str

    def __str__(self) -> str:
        return f"{self.model.__name__} {self.pk}"


class ModelReference:
    """A reference stands in for a model instance, and knows only which row it is.

    In a body it has its primary key and its model's methods and constants, and refuses the rest,
    because a replay could read other values. A reference that reaches any other code unreplaced,
    as in a step's closure, loads its instance on first use and passes everything on to that.

    Its own attributes have a prefix, so that they hide none of the model's.
    """

    __slots__ = ("_dbos_instance", "_dbos_row", "_dbos_text")
    _dbos_row: Row
    _dbos_instance: Model | None
    #: What ``str()`` gives, if it was stored as part of an exception's message.
    _dbos_text: str | None

    def __init__(self, row: Row, text: str | None = None) -> None:
        object.__setattr__(self, "_dbos_row", row)
        object.__setattr__(self, "_dbos_instance", None)
        object.__setattr__(self, "_dbos_text", text)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Model]:  # type: ignore[override]
        """The model, which makes ``isinstance()`` and ``super()`` work."""
        return self._dbos_row.model

    def __getattr__(self, name: str) -> Any:
        model, pk, database = row = self._dbos_row
        if name == "_meta":
            return model._meta
        if name == "pk":
            return pk
        if name in (key := key_values(row)):
            return key[name]
        # Libraries probe for special names, which is no reason to run a query.
        if name.startswith("__") and name != "__dict__" and not hasattr(model, name):
            raise AttributeError(name)
        if (instance := Engine.instance_for(self)) is not None:
            return getattr(instance, name)
        if name == "_state":
            state = ModelState()
            state.db, state.adding = database, False
            return state
        return _attribute_in_body(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_instance_to_change(self, name), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_instance_to_change(self, name), name)

    def __eq__(self, other: object) -> bool:
        return Model.__eq__(self, other)

    def __hash__(self) -> int:
        return hash(self._dbos_row.pk)

    def __lt__(self, other: object) -> Any:
        return self.__getattr__("__lt__")(other)

    def __bool__(self) -> bool:
        for name in ("__bool__", "__len__"):
            if hasattr(self._dbos_row.model, name):
                return bool(self.__getattr__(name)())
        return True

    def __str__(self) -> str:
        return self.__getattr__("__str__")() if self._dbos_text is None else self._dbos_text

    def __repr__(self) -> str:
        return f"<reference to {self._dbos_row}>"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return ModelReference, (self._dbos_row, self._dbos_text)


class Engine:
    """The functions that tell references where the calling code is, set by the engine."""

    #: Returns the instance that a reference stands for here, or None in a body.
    instance_for: ClassVar[Callable[[ModelReference], Model | None]]
    #: Is called each time that a stored reference is read.
    note_reference: ClassVar[Callable[[], None]]


def _attribute_in_body(reference: ModelReference, name: str) -> Any:
    row = reference._dbos_row
    if name in _field_names(row.model):
        raise UsageError(
            f"A workflow's body reads the field {name!r} of {row}, which a replay could find "
            "changed. Read it in a @dbos.step or @dbos.transaction, and return what the body needs."
        )
    found: Any = next((vars(cls)[name] for cls in row.model.__mro__ if name in vars(cls)), _MISSING)
    if found is _MISSING or name == "__dict__":
        raise AttributeError(
            f"{row} has no attribute {name!r}. In a workflow's body, an instance has only its "
            "primary key and what its class defines."
        )
    if name in _ROW_METHODS and inspect.isfunction(found):
        found = _not_in_body(found)
    if isinstance(found, cached_property | functools.cached_property):
        return found.func(reference)
    return found.__get__(reference, row.model) if hasattr(type(found), "__get__") else found


def _not_in_body(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method that a body cannot call, but can make a step of: ``step(order.delete)()``."""

    @functools.wraps(method)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        if type(self) is ModelReference:
            raise UsageError(
                f"A workflow's body calls {method.__name__}() on {self._dbos_row}, and every "
                "replay would call it again. Call it in a @dbos.transaction function."
            )
        return method(self, *args, **kwargs)

    return checked


def _instance_to_change(reference: ModelReference, name: str) -> Model:
    if (instance := Engine.instance_for(reference)) is None:
        raise UsageError(
            f"A workflow's body changes {name!r} of {reference._dbos_row}, but each step loads the "
            "row afresh and would not see that. Pass the value to a step, and change it there."
        )
    return instance


@functools.lru_cache(maxsize=1024)
def _field_names(model: type[Model]) -> frozenset[str | None]:
    """Returns the attributes through which an instance gives its fields and its relations."""
    names: set[str | None] = set()
    for field in model._meta.get_fields():
        if isinstance(field, ForeignObjectRel):
            names.add(field.get_accessor_name())
        else:
            names |= {field.name, getattr(field, "attname", None)}
    return frozenset(names)


def _parts(model: type[Model], pk: Any) -> list[tuple["Field[Any, Any]", Any]]:
    """Pairs each field of a primary key with its value. Only a composite key has several."""
    values = pk if model._meta.is_composite_pk else [pk]
    return list(zip(model._meta.pk_fields, values, strict=True))


def key_values(row: Row) -> dict[str, Any]:
    """Returns the attributes that follow from a row's primary key, such as ``id``."""
    values = {}
    for field, value in _parts(row.model, row.pk):
        values[field.attname] = value
        # With multi-table inheritance, the key is also that of each parent's row.
        link: Any = field
        while link.remote_field and link.remote_field.parent_link:
            link = link.target_field
            values[link.attname] = value
    return values


def is_saved(instance: Model) -> bool:
    """Returns whether an instance has a row. A key is no proof, as it may be a field's default."""
    if type(instance) is ModelReference:  # type: ignore[comparison-overlap]
        return True
    parts = _parts(instance.__class__, instance.pk)
    return not instance._state.adding and all(value is not None for _, value in parts)


def database_of(instance: Model) -> str:
    """Returns the alias of an instance's database, or of the primary if that one is a replica.

    A replica may not have the latest version of the row. An alias counts as one if the routers send
    the model's reads and writes to different databases, and treat this alias as a copy.
    """
    if type(instance) is ModelReference:  # type: ignore[comparison-overlap]
        return instance._dbos_row.database  # type: ignore[unreachable,unused-ignore]
    model, own = instance.__class__, instance._state.db
    primary = router.db_for_write(model, instance=instance)
    if own in (None, primary) or connections[own].settings_dict["TEST"]["MIRROR"] == primary:
        return primary
    if (reads := router.db_for_read(model)) == primary:
        return own
    on_primary = model.from_db(primary, [], [])
    return primary if reads == own or router.allow_relation(instance, on_primary) else own


def write(instance: Model) -> tuple[str, Any, str]:
    """Returns the label, the primary key as JSON and the database of a saved instance."""
    model = instance.__class__
    label = model._meta.label_lower
    if _find_model(label) is not model:
        raise Refusal(f"its model, {label}, is not one of an installed app. Pass its primary key.")
    key = []
    for field, given in _parts(model, instance.pk):
        # After create(pk="7"), an instance holds its key as it was given.
        value = field.to_python(given)
        key.append(value if type(value) in (int, str) else field.value_to_string(instance))
    return label, key if model._meta.is_composite_pk else key[0], database_of(instance)


def read(label: str, key: Any, database: str, text: str | None = None) -> ModelReference:
    """Does the reverse of ``write``."""
    if (model := _find_model(label)) is None:
        raise CodeChanged(
            f"The stored value needs the model {label[:200]}, which is not installed. If it was "
            "moved or renamed, keep a proxy model under the old name."
        )
    try:
        connections[database]
    except ConnectionDoesNotExist:
        raise CodeChanged(
            f"The stored {model.__name__} is in the database {database[:200]!r}, which is not in "
            "the DATABASES setting. Keep the old alias there."
        ) from None
    values = tuple(field.to_python(value) for field, value in _parts(model, key))
    Engine.note_reference()
    pk = values if model._meta.is_composite_pk else values[0]
    return ModelReference(Row(model, pk, database), text)


def _find_model(label: str) -> type[Model] | None:
    try:
        return apps.get_model(label)
    except LookupError:
        return None
