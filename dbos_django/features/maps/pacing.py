"""Keeps a map going while its parent is suspended.

An item that has to wait for its turn is ``DELAYED`` with no time. When an item ends, it leaves a
wake-up, as any child does, and the worker that takes that wake-up *advances* the map. That reads
only a few entries of the index ``dbos_call_children``, however many items there are.
"""

from typing import NamedTuple

from ...db.statements import CALL_STATE, Database, Statement, each
from ...engine.wakeups import BATCH, READY
from ...status import FAILED, Reason, Status
from .. import call_children

#: The states of the items that take up one of the map's places.
_IN_PROGRESS = Status.ENQUEUED, Status.PENDING, Status.SUSPENDED, Status.DELAYED, Reason.BLOCKED
_WAITING = (Reason.AWAITING_TURN,)
#: With ``on_error="hold"``, an item in one of these states keeps the map from ending.
_FAILED = *FAILED, Reason.DEADLINE
_FAILED_OR_CANCELLED = *_FAILED, Status.CANCELLED


def _first(
    states: tuple[str, ...], limit: str, map_id: str = "%(id)s::text", lock: str = ""
) -> str:
    """SQL for the ids of a map's first few items in each of these states.

    With one lookup for each state, in the index's order, Postgres reads no other item whatever its
    statistics say. Given ``IN``, it may read them all.
    """
    return f"""
        SELECT id FROM unnest(ARRAY[{", ".join(f"'{state}'" for state in states)}]) state, LATERAL (
            SELECT workflow_uuid AS id FROM dbos_workflow_status
            WHERE call_id = {map_id} AND {CALL_STATE} = state
            ORDER BY position LIMIT {limit} {lock}
        ) item
    """


def _any(states: tuple[str, ...], map_id: str = "%(id)s::text") -> str:
    return f"EXISTS ({_first(states, '1', map_id)})"


class MapRow(NamedTuple):
    """The columns of a map that has been locked."""

    id: str
    parent: str
    total: int
    concurrency: int | None
    on_error: str
    deadline: int | None
    is_over: bool


_COLUMNS = "id, workflow_uuid, total, concurrency, on_error, deadline, is_over"
_LOCK = Statement(
    "lock_map", f"SELECT {_COLUMNS} FROM dbos_maps WHERE id = %(id)s::text FOR UPDATE"
)
_TRY_LOCK = Statement(
    "try_lock_maps",
    f"""
    SELECT given, free.* FROM {each("ids")} given LEFT JOIN LATERAL (
        SELECT {_COLUMNS} FROM dbos_maps WHERE id = given FOR UPDATE SKIP LOCKED
    ) free ON true
    WHERE EXISTS (SELECT FROM dbos_maps WHERE id = given OFFSET 0)
    """,
)


def lock(db: Database, id: str) -> MapRow:
    return MapRow(*db.run(_LOCK, id=id)[0])


def item_id(map_id: str, index: int) -> str:
    """``wakeups.deliver`` recognizes an item, and finds its map, by the form of this id."""
    return f"{map_id}-{index}"


_LOOK_AGAIN = Statement(
    "look_at_maps_again", f"INSERT INTO dbos_wakeups (workflow_uuid) SELECT {each('ids')}"
)


def advance_all(db: Database, ids: list[str]) -> int:
    """Advances the maps whose items have changed. Returns how many of them moved."""
    rows = db.run(_TRY_LOCK, ids=ids)
    if busy := [item_id(id, 0) for id, locked, *_ in rows if locked is None]:
        db.run(_LOOK_AGAIN, ids=busy)
    return sum(advance(db, MapRow(*row[1:])).has_moved for row in rows if row[1] is not None)


class _Counts(NamedTuple):
    """The states that a map's items are in."""

    #: In each state, counting stops at the map's concurrency, or at 1 if it has none.
    in_progress: int
    any_waiting: bool
    any_failed: bool
    any_failed_or_cancelled: bool


# This must be a later statement than the one that locks the map, so that it sees the items that the
# lock's last holder has queued.
_COUNT = Statement(
    "count_items",
    f"""
    SELECT (SELECT count(*) FROM ({_first(_IN_PROGRESS, "%(most)s::int")}) few),
        {_any(_WAITING)}, {_any(_FAILED)}, {_any(_FAILED_OR_CANCELLED)}
    """,
)

_QUEUE_NEXT = Statement(
    "queue_next_items",
    f"""
    UPDATE dbos_workflow_status SET {READY} WHERE workflow_uuid = ANY(ARRAY(
        {_first(_WAITING, "%(count)s::int", lock="FOR NO KEY UPDATE SKIP LOCKED")}
    ))
    RETURNING true
    """,
)

_SET_OVER = Statement(
    "set_map_over",
    """
    WITH changed AS (UPDATE dbos_maps SET is_over = %(is_over)s::bool WHERE id = %(id)s::text)
    INSERT INTO dbos_wakeups (workflow_uuid) SELECT %(parent)s::text WHERE %(is_over)s::bool
    """,
)

_NOT_BEGUN = f"{CALL_STATE} IN ('{Reason.AWAITING_TURN}', 'ENQUEUED') AND claims = 0"
NOT_BEGUN = call_children.children_where("unstarted_items", _NOT_BEGUN)
_SOME_NOT_BEGUN = call_children.children_where(
    "some_unstarted_items",
    _NOT_BEGUN,
    f"LIMIT {BATCH} FOR NO KEY UPDATE SKIP LOCKED",
)


class Advance(NamedTuple):
    """This says what advancing a map has done."""

    has_moved: bool
    #: No item is left to wait for.
    is_over: bool


def advance(db: Database, row: MapRow) -> Advance:
    """Queues as many items as a locked map has places for, and wakes its parent if it is over."""
    counts = _Counts(*db.run(_COUNT, id=row.id, most=row.concurrency or 1)[0])
    is_failing = row.on_error == "raise" and counts.any_failed_or_cancelled
    # Withdrawn items leave wake-ups too, so another advance follows this one.
    moved = is_failing and call_children.withdraw(db, _SOME_NOT_BEGUN, row.id) > 0
    places = (row.concurrency or 0) - counts.in_progress
    if counts.any_waiting and places > 0 and not moved:
        moved = bool(db.run(_QUEUE_NEXT, id=row.id, count=places))
    is_held = row.on_error == "hold" and counts.any_failed
    is_over = not (counts.in_progress or counts.any_waiting or is_held)
    if is_over != row.is_over:
        db.run(_SET_OVER, id=row.id, parent=row.parent, is_over=is_over)
        db.effects.changed.append(row.parent)
        moved = True
    db.effects.new_work |= moved
    return Advance(moved, is_over)


_FAILED_IDS = Statement("failed_items", _first(_FAILED_OR_CANCELLED, "ALL"))


def failed_items(db: Database, id: str) -> list[str]:
    """Returns the ids of the items that have failed, or that somebody has cancelled."""
    return [item for (item,) in db.run(_FAILED_IDS, id=id)]


_NUDGE_IDLE = Statement(
    "nudge_idle_maps",
    f"""
    INSERT INTO dbos_wakeups (workflow_uuid)
    SELECT id || '-0' FROM dbos_maps m
    WHERE NOT is_over AND NOT {_any(_IN_PROGRESS, "m.id")}
        AND ({_any(_WAITING, "m.id")} OR on_error <> 'hold' OR NOT {_any(_FAILED, "m.id")})
    RETURNING true
    """,
)


def nudge_idle(db: Database) -> None:
    """Has the maps advanced that could move and have no item in progress to leave a wake-up.

    Their wake-up may have been taken by a worker of a release that has no maps. Or their next item
    was locked, or a failed one has been deleted.
    """
    db.effects.new_work |= bool(db.run(_NUDGE_IDLE))
