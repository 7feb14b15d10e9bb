"""Replaces the references in a value with model instances, loaded with one query for each model."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from operator import is_
from types import MethodType, SimpleNamespace
from typing import Any

from django.db import connections
from django.db.models import Model, QuerySet

from . import classes
from .formats import MAX_DEPTH
from .references import ModelReference, Row, key_values
from .sets import StableFrozenSet, StableSet

#: The most rows that one query loads. Postgres runs out of stack on many more composite keys.
_BATCH = 2000

_ATOMS = frozenset((str, int, float, bool, type(None)))
_COLLECTIONS = frozenset((list, tuple, set, frozenset, StableSet, StableFrozenSet))
_MAPPINGS = frozenset((dict, OrderedDict, defaultdict, Counter))


def rows_in(value: object) -> set[Row]:
    """Returns the rows that the references in a value point at."""
    rows: set[Row] = set()

    def note(reference: ModelReference) -> ModelReference:
        rows.add(reference._dbos_row)
        return reference

    _Replacer(note).within(value)
    return rows


def replace(value: Any, instances: dict[Row, Model]) -> Any:
    """Returns a value with these instances in place of its references. It changes nothing."""
    return _Replacer(lambda reference: instances[reference._dbos_row]).within(value)


def load(rows: Iterable[Row], *, must_exist: bool, lock_on: str | None = None) -> dict[Row, Model]:
    """Loads rows. Those of the database ``lock_on`` stay locked until its transaction ends.

    A row that has gone raises its model's ``DoesNotExist`` if it ``must_exist``. Otherwise its
    instance has only the primary key, and raises that error when another field is read.
    """
    keys = defaultdict(list)
    for model, pk, database in rows:
        keys[model, database].append(pk)
    loaded = {}
    # Models and rows are locked in a fixed order, so that two steps do not deadlock over them.
    for model, database in sorted(keys, key=lambda group: _root_table(group[0])):
        wanted = keys[model, database]
        found = _fetch(model, database, wanted, lock=database == lock_on)
        for pk in wanted:
            row = Row(model, pk, database)
            if pk not in found and must_exist:
                message = f"{row} has been deleted from the database {database!r}."
                raise model.DoesNotExist(message)  # type: ignore[attr-defined]
            loaded[row] = found[pk] if pk in found else _with_only_key(row)
    return loaded


def _root_table(model: type[Model]) -> str:
    return [model, *model._meta.get_parent_list()][-1]._meta.db_table


def _fetch(model: type[Model], database: str, keys: list[Any], *, lock: bool) -> dict[Any, Model]:
    # The default manager may hide the row, as one for soft deletion does.
    rows = model._base_manager.using(database).order_by()
    found = {}
    if lock and _may_lock(model, database):
        locking = rows.select_related(None).select_for_update(no_key=True).order_by("pk")
        found = _in_batches(locking, keys)
    # Row-level security hides a row from a locking query if the role may only read that row.
    return found | _in_batches(rows, [key for key in keys if key not in found])


_MAY_LOCK = """
    SELECT bool_and(relkind IN ('r', 'p') AND has_any_column_privilege(oid, 'UPDATE'))
    FROM pg_class WHERE oid IN (SELECT to_regclass(unnest(%s::text[])))
"""
#: Only a yes is remembered, since an old no would let a step change a row that it has not locked.
_lockable: set[tuple[type[Model], str]] = set()


def _may_lock(model: type[Model], database: str) -> bool:
    """Postgres locks rows only for a role that may update their table, and not in every view."""
    if (model, database) not in _lockable:
        connection = connections[database]
        family = [model, *model._meta.get_parent_list()]
        tables = [connection.ops.quote_name(member._meta.db_table) for member in family]
        with connection.cursor() as cursor:
            cursor.execute(_MAY_LOCK, [tables])
            if cursor.fetchone()[0]:
                _lockable.add((model, database))
    return (model, database) in _lockable


def _in_batches(rows: "QuerySet[Any]", keys: list[Any]) -> dict[Any, Model]:
    if not keys:
        return {}
    model, database = rows.model, rows.db
    size = _BATCH
    if limit := connections[database].features.max_query_params:
        size = min(size, limit // (len(keys[0]) if model._meta.is_composite_pk else 1))
    found, remaining = {}, iter(keys)
    while batch := list(islice(remaining, size)):
        found.update({instance.pk: instance for instance in rows.filter(pk__in=batch)})
    return found


def _with_only_key(row: Row) -> Model:
    key = key_values(row)
    names = [field.attname for field in row.model._meta.concrete_fields if field.attname in key]
    return row.model.from_db(row.database, names, [key[name] for name in names])


class _Replacer:
    """A replacer goes through one value, and copies the containers in which a reference changes."""

    def __init__(self, replacement: Callable[[ModelReference], object]) -> None:
        self._replacement = replacement
        # A step's arguments are not stored, so they can have cycles. Each entry keeps its value
        # alive, so the id cannot be reused.
        self._seen: dict[int, tuple[object, object]] = {}

    def within(self, value: Any, depth: int = 0) -> Any:
        if type(value) is ModelReference:
            return self._replacement(value)
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        if depth > 2 * MAX_DEPTH or (taken := _take_apart(value)) is None:
            return value
        parts, rebuild = taken
        self._seen[id(value)] = value, value
        new = [part if type(part) in _ATOMS else self.within(part, depth + 1) for part in parts]
        if not all(map(is_, parts, new)):
            self._seen[id(value)] = value, rebuild(new)
        return self._seen[id(value)][1]


def _take_apart(value: Any) -> tuple[list[Any], Callable[[list[Any]], object]] | None:
    """Returns a container's parts, and a function that makes a like container from others."""
    kind: Any = type(value)
    if kind in _COLLECTIONS:
        return list(value), kind
    if kind in _MAPPINGS:
        return [*value, *value.values()], partial(_mapping_like, value)
    if kind is deque:
        return list(value), partial(deque, maxlen=value.maxlen)
    if classes.is_namedtuple(kind):
        return list(value), kind._make
    if kind is MethodType:
        return [value.__self__], lambda new: MethodType(value.__func__, *new)
    if kind is partial:
        parts = [value.func, value.args, value.keywords]
        return parts, lambda new: partial(new[0], *new[1], **new[2])
    if classes.is_pydantic_model(kind):
        state = dict(value)
        return list(state.values()), partial(_model_like, value, state)
    if kind is SimpleNamespace:
        return list(vars(value).values()), partial(_object_like, value, vars(value))
    if classes.is_record(kind):
        names = [*classes.fields_of(kind), *classes.other_attributes(value)]
        state = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return list(state.values()), partial(_object_like, value, state)
    return None


def _mapping_like(original: dict[Any, Any], new: list[Any]) -> object:
    mapping = copy.copy(original)
    mapping.clear()
    for key, item in zip(new, new[len(original) :], strict=False):
        mapping[key] = item
    return mapping


def _model_like(original: Any, state: dict[str, Any], new: list[Any]) -> object:
    changed = {name: v for name, v in zip(state, new, strict=True) if v is not state[name]}
    return original.model_copy(update=changed)


def _object_like(original: object, state: dict[str, Any], new: list[Any]) -> object:
    other = copy.copy(original)
    for name, item in zip(state, new, strict=True):
        object.__setattr__(other, name, item)  # The class may be frozen.
    return other
