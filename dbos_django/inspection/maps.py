"""Counts the items of a workflow's calls of ``dbos.map``, for ``progress()`` and the admin."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ..db.django_connection import DjangoConnection
from ..db.statements import CALL_STATE, Database, Statement
from ..status import FAILED, LIVE, Reason, Status

if TYPE_CHECKING:
    from ..models import WorkflowStatus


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
    total: int
    done: int
    #: The items that have failed or are blocked, and those that somebody has cancelled.
    retryable: int
    cancelled: int

    @property
    def failed(self) -> int:
        return self.retryable + self.cancelled


def _items(map_id: str, *states: str) -> str:
    return f"""
        FROM dbos_workflow_status
        WHERE call_id = {map_id} AND {CALL_STATE} IN ({", ".join(f"'{each}'" for each in states)})
    """


_RETRYABLE = *FAILED, Reason.DEADLINE, Reason.BLOCKED
_NOT_RUN = Reason.AWAITING_TURN, Reason.WITHDRAWN

# A rewind and continue_as_new delete the record of the call, so only today's history counts.
_SUMMARIES = Statement(
    "map_summaries",
    f"""
    SELECT id, function_id, name, on_error, total,
        (SELECT count(*) {_items("m.id", Status.SUCCESS)}),
        (SELECT count(*) {_items("m.id", *_RETRYABLE)}),
        (SELECT count(*) {_items("m.id", Status.CANCELLED)})
    FROM dbos_maps m, LATERAL (
        SELECT function_id FROM dbos_step_attempts WHERE call_id = m.id LIMIT 1
    ) a
    WHERE m.workflow_uuid = %(id)s::text
    ORDER BY function_id
    """,
)


def summaries(id: str, db: Database | None = None) -> list[MapSummary]:
    """Describes each of a workflow's maps, in the order of the calls."""
    rows = (db or DjangoConnection()).run(_SUMMARIES, id=id)
    return [MapSummary(*row) for row in rows]


def is_held(row: "WorkflowStatus") -> bool:
    """Whether a workflow is a failed item that its map is holding, and so can be cancelled."""
    if not (row.status in FAILED or row.reason == Reason.DEADLINE) or row.call_id is None:
        return False
    return bool(DjangoConnection().run(_IS_HOLDING, id=row.call_id))


_IS_HOLDING = Statement(
    "map_is_holding",
    "SELECT true FROM dbos_maps WHERE id = %(id)s::text AND on_error = 'hold' AND NOT is_over",
)


# Each part is one range of the index on a call's children, so the size of the map does not matter.
_FIRST_ITEMS = Statement(
    "first_map_items",
    " UNION ALL ".join(
        f"(SELECT {rank}, position, workflow_uuid {_items('%(id)s::text', state)} "
        "ORDER BY position LIMIT %(limit)s::int)"
        for rank, state in enumerate(
            [*_RETRYABLE, Status.CANCELLED, *LIVE, Status.SUCCESS, *_NOT_RUN]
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
