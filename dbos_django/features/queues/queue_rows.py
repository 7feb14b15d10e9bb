"""The SQL that stores and changes queues.

A row in ``dbos_queues`` has two sets of limits: ``declared`` comes from the code, and ``overrides``
is set at run time and takes precedence.
"""

from typing import Any

from ...db.statements import LIVE, STATUS_NO_INDEX, Database, Statement, among
from ...status import EXCLUSIVE_QUEUE

_DECLARE = Statement(
    "declare_queues",
    """
    INSERT INTO dbos_queues (name, declared)
    SELECT key, value FROM jsonb_each(%(queues)s::jsonb) ORDER BY key
    ON CONFLICT (name) DO UPDATE SET declared = excluded.declared
    """,
)


def declare(db: Database, queues: dict[str, dict[str, Any]]) -> None:
    """Stores the limits that the code declares. Any overrides stay in force."""
    db.run(_DECLARE, queues=queues)


_CREATE = Statement(
    "create_queue",
    """
    INSERT INTO dbos_queues (name, declared, overrides)
    VALUES (%(name)s::text, %(declared)s::jsonb, %(overrides)s::jsonb)
    ON CONFLICT DO NOTHING RETURNING true
    """,
)


def create(
    db: Database, name: str, declared: dict[str, Any] | None, overrides: dict[str, Any]
) -> bool:
    """Inserts a queue's row. Returns False if it already has one."""
    return bool(db.run(_CREATE, name=name, declared=declared, overrides=overrides))


_CHANGE = Statement(
    "change_queue",
    """
    UPDATE dbos_queues SET paused = coalesce(%(paused)s::bool, paused),
        overrides = CASE WHEN %(reset)s::bool THEN '{}' ELSE overrides || %(limits)s::jsonb END,
        keys_optional = keys_optional OR coalesce(
            overrides ->> 'partition_concurrency', overrides ->> 'partition_rate_limit'
        ) IS NULL
    WHERE name = %(name)s::text
    """,
)


def change(
    db: Database, name: str, limits: dict[str, Any], paused: bool | None, reset: bool
) -> None:
    """Adds overrides or, with ``reset``, removes them all. ``paused=None`` leaves that as it is."""
    db.effects.new_work = True
    db.run(_CHANGE, name=name, limits=limits, paused=paused, reset=reset)


_SHORTEN = Statement(
    "shorten_rate_uses",
    """
    WITH ends AS MATERIALIZED (
        SELECT dbos_now() + %(queue_period)s::bigint AS of_queue,
            dbos_now() + %(partition_period)s::bigint AS of_partition
    )
    UPDATE dbos_rate_uses
    SET expires_at = CASE partition_key WHEN '' THEN of_queue ELSE of_partition END
    FROM ends
    WHERE queue_name = %(queue)s::text
        AND expires_at > CASE partition_key WHEN '' THEN of_queue ELSE of_partition END
    """,
)


def shorten_rate_uses(
    db: Database, queue: str, queue_period: int | None, partition_period: int | None
) -> None:
    """Stops past starts from counting against a rate limit for longer than its current period.

    The periods are in milliseconds. The caller must hold the queue's lock.
    """
    db.run(_SHORTEN, queue=queue, queue_period=queue_period, partition_period=partition_period)


_DELETE = Statement(
    "delete_queue",
    f"""
    WITH live AS (
        SELECT count(*) FROM dbos_workflow_status
        WHERE queue_name = %(name)s::text AND status IN {LIVE}
    ),
    deleted AS (
        DELETE FROM dbos_queues WHERE name = %(name)s::text AND (SELECT * FROM live) = 0
        RETURNING true
    )
    SELECT (SELECT * FROM live), EXISTS (SELECT FROM deleted)
    """,
)


def delete_if_unused(db: Database, name: str) -> tuple[int, bool]:
    """Deletes a queue that has no live workflows. Returns their count, and whether it did."""
    live, deleted = db.run(_DELETE, name=name)[0]
    return live, deleted


_NEAREST_PARTITION = Statement(
    "nearest_partition",
    f"""
    WITH RECURSIVE line(parent, key) AS (
        SELECT %(id)s::text COLLATE "C", NULL::text COLLATE "C"
        UNION
        SELECT up.* FROM line, LATERAL (
            SELECT parent_workflow_id,
                CASE WHEN queue_name <> '{EXCLUSIVE_QUEUE}' THEN queue_partition_key END
            FROM dbos_workflow_status WHERE workflow_uuid = line.parent LIMIT 1
        ) up
        WHERE line.key IS NULL
    )
    SELECT key FROM line WHERE key IS NOT NULL
    """,
)


def nearest_partition(db: Database, id: str) -> str | None:
    """Returns the partition key of a workflow, or else of its nearest ancestor that has one.

    The key of an exclusive workflow does not count, since it is a lock and not a tenant.
    """
    return next((key for (key,) in db.run(_NEAREST_PARTITION, id=id)), None)


_PARTITION_HELD = Statement(
    "partition_held_by_waiter",
    f"""
    WITH RECURSIVE ancestry AS (
        SELECT workflow_uuid, parent_workflow_id, queue_name, queue_partition_key
        FROM dbos_workflow_status WHERE workflow_uuid = %(waiter)s::text
        UNION
        SELECT up.* FROM ancestry, LATERAL (
            SELECT workflow_uuid, parent_workflow_id, queue_name, queue_partition_key
            FROM dbos_workflow_status w
            WHERE workflow_uuid = ancestry.parent_workflow_id AND {STATUS_NO_INDEX} IN {LIVE}
            LIMIT 1
        ) up
    )
    SELECT target.workflow_uuid, ancestry.workflow_uuid,
        ancestry.queue_name, ancestry.queue_partition_key
    FROM (SELECT * FROM dbos_workflow_status WHERE workflow_uuid = {among("ids")} OFFSET 0) target
    JOIN ancestry USING (queue_name, queue_partition_key)
    JOIN dbos_queues q ON q.name = ancestry.queue_name
    WHERE (coalesce(q.declared, '{{}}') || q.overrides) ->> 'partition_concurrency' IS NOT NULL
        AND (
            q.name <> '{EXCLUSIVE_QUEUE}' OR ancestry.workflow_uuid = %(waiter)s::text
            OR NOT %(is_watched)s::bool
        )
        AND (
            target.started_at_epoch_ms IS NULL
            -- An exclusive child that has begun was lent its parent's lock.
            OR (target.parent_workflow_id = %(waiter)s::text AND q.name <> '{EXCLUSIVE_QUEUE}')
        )
    LIMIT 1
    """,
)


def partition_held_by_waiter(
    db: Database, waiter: str, ids: list[str], *, is_watched: bool
) -> tuple[str, str, str, str] | None:
    """Looks for a wait that could deadlock on ``partition_concurrency``.

    That is a wait for one of ``ids`` that needs a place in a partition in which the waiter, or one
    of its ancestors, holds a place. Returns that id, the holder's id, the queue and the partition
    key.

    If the wait ``is_watched`` by ``deadlocks.py``, an ancestor's exclusive lock does not count.
    That ancestor may not be waiting at all.
    """
    rows = db.run(_PARTITION_HELD, waiter=waiter, ids=ids, is_watched=is_watched)
    return next(iter(rows), None)
