"""What the store needs from a connection, and the pieces that its statements share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import orjson

from .. import status

Row: TypeAlias = tuple[Any, ...]

LIVE = "({})".format(", ".join(f"'{word}'" for word in status.LIVE))

#: ``w.status``, hidden from the planner, for statements that find ``w`` by its key. Statistics
#: often say that no row is running or queued, and a partial index then looks cheaper than the key.
STATE = "(w.status || '')"

#: A row whose changes somebody may be waiting for. A parent needs no flag to wait for its child.
WATCHED = "(w.awaited OR w.parent_workflow_id IS NOT NULL)"


def each(parameter: str) -> str:
    """A list of strings, as a set of rows."""
    return f"json_array_elements_text(%({parameter})s::json)"


def among(parameter: str) -> str:
    """A list of strings, as the right side of ``=``."""
    return f"ANY(ARRAY(SELECT {each(parameter)}))"


def keyed(value: str) -> str:
    """One key, as the right side of ``=`` in an UPDATE's or a DELETE's join.

    Postgres cannot hash or merge on this form, so it looks each key up. With a plain ``=``, stale
    statistics can have it read the whole table for one batch.
    """
    return f"ANY(ARRAY[{value}])"


class Statement:
    """Named SQL. Every ``%(parameter)s`` carries a cast; lists and dicts are sent as JSON."""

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
    """What a transaction has to tell others, once it has committed."""

    #: Workflows that have ended or have a new message, event or stream value.
    changed: list[str] = field(default_factory=list)
    #: A worker could find something to do.
    work: bool = False
    #: A running execution has lost its workflow.
    aborted: bool = False
    #: Log lines and signals.
    reports: list[Callable[[], None]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.changed or self.work or self.aborted or self.reports)


class Database(ABC):
    """Django's connection or one of a worker's own, as the store sees both."""

    effects: PostCommitEffects

    @abstractmethod
    def run(self, statement: Statement, /, **parameters: object) -> list[Row]: ...

    @abstractmethod
    def transaction(self) -> AbstractContextManager[object]: ...

    def run_deferred(self, statement: Statement, /, **parameters: object) -> None:
        """A write whose answer nobody reads. It may travel, and fail, with a later statement."""
        self.run(statement, **parameters)

    def run_last(self, statement: Statement, /, **parameters: object) -> None:
        """A transaction's last statement, with which COMMIT may travel. It fails by raising."""
        self.run(statement, **parameters)

    def set_local(self, settings: dict[str, str]) -> None:
        """Changes Postgres settings until the open transaction ends."""
        self.run_deferred(_SET_LOCAL, settings=settings)

    def take_effects(self) -> PostCommitEffects:
        effects, self.effects = self.effects, PostCommitEffects()
        return effects
