"""Counts the items of a workflow's calls of ``dbos.map``, for ``progress()`` and the admin."""

from dataclasses import dataclass
from typing import NamedTuple

from ..db.django_connection import DjangoConnection
from ..db.statements import CALL_STATE, Database, Statement
from ..status import LIVE, Reason, Status


@dataclass(frozen=True, kw_only=True)
class MapProgress:
    """How far the items of a workflow's maps have got."""

    #: The items that have succeeded.
    done: int
    #: The items that have failed or are blocked, or that somebody has cancelled.
    failed: int
    total: int


class MapSummary(NamedTuple):
    """A summary describes one call of ``map``."""

    id: str
    #: The step id of the call, and the name of the step or workflow that it runs.
    step: int
    name: str
    on_error: str
    is_over: bool
    total: int
    done: int
    failed: int


def _items(map_id: str, *states: str) -> str:
    return f"""
        FROM dbos_workflow_status
        WHERE call_id = {map_id} AND {CALL_STATE} IN ({", ".join(f"'{each}'" for each in states)})
    """


_FAILED = (
    Status.ERROR,
    Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED,
    Status.CANCELLED,
    Reason.DEADLINE,
    Reason.BLOCKED,
)

# A rewind and continue_as_new delete the record of the call, so only today's history counts.
_SUMMARIES = Statement(
    "map_summaries",
    f"""
    SELECT m.id, a.function_id, m.name, m.on_error, m.is_over, m.total,
        (SELECT count(*) {_items("m.id", Status.SUCCESS)}),
        (SELECT count(*) {_items("m.id", *_FAILED)})
    FROM dbos_maps m, LATERAL (
        SELECT function_id FROM dbos_step_attempts WHERE call_id = m.id LIMIT 1
    ) a
    WHERE m.workflow_uuid = %(id)s::text
    ORDER BY a.function_id
    """,
)


def summaries(id: str, db: Database | None = None) -> list[MapSummary]:
    """Describes each of a workflow's maps, in the order of the calls."""
    return [MapSummary(*row) for row in (db or DjangoConnection()).run(_SUMMARIES, id=id)]


# Each part is one range of the index on a call's children, so the size of the map does not matter.
_FIRST_ITEMS = Statement(
    "first_map_items",
    " UNION ALL ".join(
        f"(SELECT {rank}, position, workflow_uuid {_items('%(id)s::text', state)} "
        "ORDER BY position LIMIT %(limit)s::int)"
        for rank, state in enumerate(
            [*_FAILED, *LIVE, Status.SUCCESS, Reason.AWAITING_TURN, Reason.WITHDRAWN]
        )
    )
    + " ORDER BY 1, 2 LIMIT %(limit)s::int",
)


def first_items(map_id: str, limit: int) -> list[str]:
    """Returns the ids of a few of a map's items: failed ones first, then those in progress."""
    return [id for *_, id in DjangoConnection().run(_FIRST_ITEMS, id=map_id, limit=limit)]


def progress(db: Database, id: str) -> MapProgress | None:
    """Adds up the maps that a workflow has begun. Returns None if it has none."""
    if not (maps := summaries(id, db)):
        return None
    return MapProgress(
        done=sum(each.done for each in maps),
        failed=sum(each.failed for each in maps),
        total=sum(each.total for each in maps),
    )
