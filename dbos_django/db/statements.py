"""Defines ``Statement``, a named piece of SQL, and ``Database``, the interface that runs one.

It also holds the SQL fragments that many statements share. In them, ``w`` is a workflow's row in
``dbos_workflow_status``.

Statistics are often out of date, since a queue can go from empty to huge in a moment. So throughout
the package, the SQL has two idioms that change no result, and only keep Postgres on the right plan:

- ``OFFSET 0`` stops it from turning a subquery into a join. The subquery then stays one index
  lookup for each outer row.
- ``column || ''`` and ``column + 0`` stop it from using an index on that column.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import orjson

from .. import status

Row: TypeAlias = tuple[Any, ...]

#: The statuses of a workflow that has not ended, as the right side of ``IN``.
LIVE = "({})".format(", ".join(f"'{word}'" for word in status.LIVE))

#: The same value as ``w.status``, written so that the planner cannot match it to an index. Use it
#: when ``w`` is looked up by its primary key. Statistics often say that no workflow is running or
#: queued, and a partial index on the status would then wrongly look cheaper than the primary key.
STATUS_NO_INDEX = "(w.status || '')"

#: True if another workflow may be waiting for ``w``. A waiter sets the ``awaited`` flag, except
#: that a parent need not set it on its own child.
MAY_HAVE_WAITERS = "(w.awaited OR w.parent_workflow_id IS NOT NULL)"

#: The status of a queued step or an item of a map, or a reason that says more. Postgres uses the
#: index dbos_call_children only if a query spells this exactly as the index does.
CALL_STATE = "(CASE WHEN reason IN ({}) THEN reason ELSE status END)".format(
    ", ".join(f"'{word}'" for word in status.CALL_REASONS)
)


#: True for a queued step or an item of a map. It cannot use the index on ``call_id``, which would
#: have Postgres read the children of every workflow to find those of one.
IS_CALL_CHILD = "call_id || '' IS NOT NULL"


def each(parameter: str) -> str:
    """Returns SQL that turns a parameter, a list of strings, into one row for each."""
    return f"json_array_elements_text(%({parameter})s::json)"


def among(parameter: str) -> str:
    """Returns SQL for the right side of ``=`` that matches any string in a list parameter."""
    return f"ANY(ARRAY(SELECT {each(parameter)}))"


def keyed(value: str) -> str:
    """Returns SQL for the right side of ``=`` in the join of an UPDATE or a DELETE.

    It means the same as ``value`` alone, but Postgres cannot use a hash or merge join on it, and so
    looks up each key in the index. With a plain ``=``, outdated statistics can make it read the
    whole table for one batch.
    """
    return f"ANY(ARRAY[{value}])"


class Statement:
    """A piece of SQL with a name, which appears as a comment in Postgres's logs and statistics.

    Write each parameter with a cast, as in ``%(id)s::text``. Lists and dicts are sent as JSON.
    ``text`` is the form for Django's cursor, and ``numbered`` is the form with ``$1`` for libpq.
    """

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = f"/* dbos:{name} */ " + " ".join(re.sub(r"--.*", "", text).split())
        self.parameters = tuple(dict.fromkeys(re.findall(r"%\((\w+)\)s", self.text)))
        numbers = {name: f"${number}" for number, name in enumerate(self.parameters, 1)}
        self.numbered = (self.text % numbers).encode()


_SET_LOCAL = Statement(
    "set_local", "SELECT set_config(key, value, true) FROM json_each_text(%(settings)s::json)"
)


def as_json(value: object) -> str:
    return orjson.dumps(value).decode()


@dataclass(slots=True)
class PostCommitEffects:
    """A record of what a transaction must announce after it has committed."""

    #: The ids of workflows that have ended or have a new message, event or stream value.
    changed: list[str] = field(default_factory=list)
    #: True if there may be new work for a worker.
    new_work: bool = False
    #: True if a run in progress has lost its workflow, so its worker should stop it.
    aborted: bool = False
    #: Functions that write log lines and send signals.
    reports: list[Callable[[], None]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.changed or self.new_work or self.aborted or self.reports)


class Database(ABC):
    """The interface through which the engine runs SQL, on Django's connection or a worker's own."""

    #: Code that changes something notes here what is to be announced after the commit.
    effects: PostCommitEffects

    @abstractmethod
    def run(self, statement: Statement, /, **parameters: object) -> list[Row]:
        """Runs a statement and returns its rows."""

    @abstractmethod
    def transaction(self) -> AbstractContextManager[object]:
        """Opens a transaction for the duration of a ``with`` block."""

    def run_deferred(self, statement: Statement, /, **parameters: object) -> None:
        """Runs a write whose result is not needed.

        To save a round trip, it may be held back and sent with a later statement. Its error is then
        raised there.
        """
        self.run(statement, **parameters)

    def run_last(self, statement: Statement, /, **parameters: object) -> None:
        """Runs a transaction's last statement, which may be sent together with the COMMIT.

        So the statement can prevent the commit only by raising an error in SQL.
        """
        self.run(statement, **parameters)

    def set_local(self, settings: dict[str, str]) -> None:
        """Changes Postgres settings until the open transaction ends."""
        self.run_deferred(_SET_LOCAL, settings=settings)

    def take_effects(self) -> PostCommitEffects:
        """Returns the effects that have been collected, and starts a new collection."""
        effects, self.effects = self.effects, PostCommitEffects()
        return effects
