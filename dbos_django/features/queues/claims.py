"""Finding work and taking it."""

import os
from typing import Any, NamedTuple, TypedDict

from ...conf import config
from ...db.statements import LIVE, Database, Statement, among, keyed
from ...engine.claim import Claim, Claimant
from ...status import Reason

# The rows of one queue that share a partition key, or have none, form a lane.
_LANE = "coalesce(queue_partition_key, '')"
_FRESH = "(started_at_epoch_ms IS NULL)"
_READY = "status = 'ENQUEUED' AND queue_name = %(queue)s::text"
_BUSY = "status = 'ENQUEUED' AND queue_name = busy.name"
_ELIGIBLE = f"""
    name = {among("names")}
    AND coalesce(application_version = %(version)s::text, true)
    AND coalesce(application_name = %(app)s::text, true)
    AND (reason = '{Reason.BLOCKED}' AND blocked_by ? %(code)s::text) IS NOT TRUE
"""


def _eligible(by: Claimant, names: list[str]) -> dict[str, object]:
    settings = config()
    return {
        "names": names,
        "code": by.code,
        "version": settings.app_version,
        "app": settings.app_name,
    }


def _first(column: str, condition: str) -> str:
    """Not min(), which reads a whole index whenever the statistics say that it is empty."""
    return f"""
        SELECT {column} FROM dbos_workflow_status WHERE {condition} AND {column} IS NOT NULL
        ORDER BY {column} LIMIT 1
    """


class Backlog(NamedTuple):
    """A queue that has work waiting."""

    queue: str
    has_partitions: bool
    limits: dict[str, Any]


class QueueSnapshot(NamedTuple):
    now: int
    wakeups: bool
    next_timer: int | None
    next_deadline: int | None
    backlogs: list[Backlog]


# An idle worker's one question. It hops from queue to queue in the index, so that its cost
# depends on neither the depth of the queues nor the number of empty ones.
_SURVEY = Statement(
    "survey",
    f"""
    WITH RECURSIVE busy(name) AS (
        SELECT ({_first("queue_name", "status = 'ENQUEUED'")})
        UNION ALL
        SELECT ({_first("queue_name", "status = 'ENQUEUED' AND queue_name > busy.name")})
        FROM busy WHERE name IS NOT NULL
    )
    SELECT dbos_now(),
        (SELECT id FROM dbos_wakeups ORDER BY id DESC LIMIT 1) IS NOT NULL,
        ({_first("delay_until_epoch_ms", "status IN ('DELAYED', 'SUSPENDED')")}),
        ({_first("workflow_deadline_epoch_ms", f"status IN {LIVE}")}),
        (
            SELECT coalesce(json_agg(json_build_array(
                busy.name,
                ({_first(_LANE, f"{_BUSY} AND {_LANE} > ''")}) IS NOT NULL,
                coalesce(q.declared, '{{}}') || coalesce(q.overrides, '{{}}')
            )), '[]')
            FROM busy LEFT JOIN dbos_queues q ON q.name = busy.name
            WHERE busy.name IS NOT NULL AND q.paused IS NOT TRUE
        )
    """,
)


def snapshot(db: Database) -> QueueSnapshot:
    now, wakeups, timer, deadline, backlogs = db.run(_SURVEY)[0]
    return QueueSnapshot(now, wakeups, timer, deadline, [Backlog(*backlog) for backlog in backlogs])


_LOCK = Statement(
    "lock_queue", "SELECT pg_advisory_xact_lock(1684172659, hashtext(%(queue)s::text))"
)


def _rate_use(partition: str) -> str:
    return f"""
        SELECT coalesce(sum(starts), 0), min(expires_at) FROM dbos_rate_uses
        WHERE queue_name = %(queue)s::text AND partition_key = {partition}
            AND expires_at > (SELECT dbos_now())
    """


_USAGE = Statement(
    "queue_usage",
    f"""
    SELECT (
        SELECT count(*) FROM dbos_workflow_status
        WHERE status = 'PENDING' AND queue_name = %(queue)s::text
    ), rate.*
    FROM ({_rate_use("''")}) rate
    """,
)


class Usage(NamedTuple):
    running: int
    starts: int
    #: When the oldest of those starts stops counting.
    next_start: int | None


def lock_and_count(db: Database, queue: str) -> Usage:
    """The count is a later statement than the lock, so it sees the last holder's claims."""
    db.run(_LOCK, queue=queue)
    return Usage(*db.run(_USAGE, queue=queue)[0])


class Lane(NamedTuple):
    key: str
    #: Claimable rows that have run before, and that have not. Counted up to the caller's room.
    begun: int
    fresh: int
    #: Workflows of this key that have begun and not ended.
    holders: int
    starts: int
    next_start: int | None


def _waiting(fresh: str) -> str:
    return f"""(
        SELECT count(*) FROM (
            SELECT FROM dbos_workflow_status
            WHERE {_READY} AND {_LANE} = lanes.key AND {_FRESH} = {fresh} AND {_ELIGIBLE}
            ORDER BY priority, position LIMIT %(room)s::int
        ) some_rows
    )"""


_LANES = Statement(
    "lanes",
    f"""
    WITH RECURSIVE lanes(key, n) AS (
        SELECT ({_first(_LANE, f"{_READY} AND {_LANE} >= %(first)s::text")}), 1
        UNION ALL
        SELECT ({_first(_LANE, f"{_READY} AND {_LANE} > lanes.key")}), n + 1
        FROM lanes WHERE key IS NOT NULL AND n < %(count)s::int
    )
    SELECT key, {_waiting("false")}, {_waiting("true")}, (
        SELECT count(*) FROM dbos_workflow_status
        WHERE queue_name = %(queue)s::text AND queue_partition_key = lanes.key
            AND started_at_epoch_ms IS NOT NULL AND status IN {LIVE}
    ), rate.*
    FROM lanes, LATERAL ({_rate_use("nullif(lanes.key, '')")}) rate
    WHERE key IS NOT NULL
    """,
)


def lanes(
    db: Database, by: Claimant, queue: str, names: list[str], first: str, count: int, room: int
) -> list[Lane]:
    """Up to ``count`` lanes that have work, in key order from ``first`` on."""
    rows = db.run(_LANES, queue=queue, first=first, count=count, room=room, **_eligible(by, names))
    return [Lane(*row) for row in rows]


class Quota(TypedDict):
    key: str
    take: int
    #: How many of them may be first runs.
    starts: int


_CLAIM = Statement(
    "claim",
    f"""
    WITH picked AS MATERIALIZED (
        SELECT head.*, lane.starts,
            row_number() OVER (PARTITION BY lane.key, fresh ORDER BY priority, position) AS place
        FROM json_to_recordset(%(quotas)s::json) AS lane(key text, take int, starts int),
        LATERAL (
            SELECT workflow_uuid AS id, {_FRESH} AS fresh, priority, position
            FROM dbos_workflow_status WHERE {_READY} AND {_LANE} = lane.key AND {_ELIGIBLE}
            ORDER BY {_FRESH}, priority, position LIMIT lane.take
            FOR NO KEY UPDATE SKIP LOCKED
        ) head
    ),
    claimed AS (
        UPDATE dbos_workflow_status w SET
            status = 'PENDING', owner_xid = %(owner)s::text, executor_id = %(worker)s::text,
            reason = NULL, detail = NULL, claims = claims + 1, updated_at = (SELECT dbos_now()),
            started_at_epoch_ms = coalesce(started_at_epoch_ms, (SELECT dbos_now())),
            workflow_deadline_epoch_ms =
                least(workflow_deadline_epoch_ms, (SELECT dbos_now()) + workflow_timeout_ms),
            application_version = coalesce(application_version, %(version)s::text),
            application_name = coalesce(application_name, %(app)s::text)
        FROM picked
        WHERE w.workflow_uuid = {keyed("picked.id")}
            AND (NOT picked.fresh OR picked.place <= picked.starts)
        RETURNING w.*, picked.fresh
    )
    SELECT workflow_uuid, name,
        (SELECT inputs FROM dbos_workflow_input i WHERE i.workflow_uuid = w.workflow_uuid),
        serialization, run_key::text, owner_xid, queue_name, queue_partition_key, updated_at,
        workflow_deadline_epoch_ms, fresh, claims, forked_from IS NOT NULL,
        coalesce(recovery_attempts, 0), on_trial, context, subjects::text,
        created_at, priority, attributes::text, parent_workflow_id IS NOT NULL, coalesce(outages, 0)
    FROM claimed w ORDER BY fresh, priority, position
    """,
)


def claim(
    db: Database, by: Claimant, queue: str, names: list[str], quotas: list[Quota]
) -> list[Claim]:
    owner = os.urandom(8).hex()
    rows = db.run(
        _CLAIM, worker=by.id, owner=owner, queue=queue, quotas=quotas, **_eligible(by, names)
    )
    return [Claim(*row) for row in rows]


_SPEND = Statement(
    "spend_rate",
    """
    INSERT INTO dbos_rate_uses (queue_name, partition_key, starts, expires_at)
    SELECT %(queue)s::text, key, starts, dbos_now() + period
    FROM json_to_recordset(%(uses)s::json) AS r(key text, starts int, period bigint)
    """,
)


def spend_rate(db: Database, queue: str, uses: list[dict[str, object]]) -> None:
    db.run(_SPEND, queue=queue, uses=uses)


_FORGET_RATES = Statement(
    "forget_rates",
    """
    DELETE FROM dbos_rate_uses WHERE id = ANY(ARRAY(
        SELECT id FROM dbos_rate_uses WHERE expires_at <= dbos_now() FOR UPDATE SKIP LOCKED
    ))
    """,
)


def delete_expired_rate_uses(db: Database) -> None:
    db.run(_FORGET_RATES)
