"""Reads queues' limits from the database."""

from typing import Any, NamedTuple

from ..db.statements import Database, Statement
from ..engine.definitions import declared_queues


class StoredQueue(NamedTuple):
    """This is a queue's row: the limits from the code, and those that were set at run time."""

    name: str
    declared: dict[str, Any] | None
    overrides: dict[str, Any]
    paused: bool
    keys_optional: bool = False

    @property
    def limits(self) -> dict[str, Any]:
        """The limits that are in force."""
        return (self.declared or {}) | self.overrides

    @property
    def original_limits(self) -> dict[str, Any]:
        """The limits that decide whether a start needs a partition key. Later ones do not."""
        if self.declared is not None:
            return self.declared
        return {} if self.keys_optional else self.overrides


_READ = Statement(
    "read_queues",
    """
    SELECT name, declared::json, overrides::json, paused, keys_optional FROM dbos_queues
    WHERE name = coalesce(%(name)s::text, name) ORDER BY name
    """,
)


def stored_queues(db: Database, name: str | None = None) -> list[StoredQueue]:
    return [StoredQueue(*row) for row in db.run(_READ, name=name)]


def known_queues(db: Database, name: str | None = None) -> list[StoredQueue]:
    """Returns the stored queues, and the declared ones that no worker has stored yet."""
    declared = {
        key: StoredQueue(key, limits, {}, False) for key, limits in declared_queues().items()
    }
    found = declared | {queue.name: queue for queue in stored_queues(db, name)}
    return [found[key] for key in sorted(found) if name in (None, key)]
