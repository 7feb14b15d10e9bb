"""Queues' limits."""

from typing import Any

from ...db.statements import LIVE, STATE, Database, Statement, among

_DECLARE = Statement(
    "declare_queues",
    """
    INSERT INTO dbos_queues (name, declared)
    SELECT key, value FROM jsonb_each(%(queues)s::jsonb) ORDER BY key
    ON CONFLICT (name) DO UPDATE SET declared = excluded.declared
    """,
)


def declare(db: Database, queues: dict[str, dict[str, Any]]) -> None:
    """Stores the limits in the code, and leaves operators' changes on top of them."""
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
    return bool(db.run(_CREATE, name=name, declared=declared, overrides=overrides))


_CHANGE = Statement(
    "change_queue",
    """
    UPDATE dbos_queues SET paused = coalesce(%(paused)s::bool, paused),
        overrides = CASE WHEN %(reset)s::bool THEN '{}' ELSE overrides || %(limits)s::jsonb END
    WHERE name = %(name)s::text
    """,
)


def change(
    db: Database, name: str, limits: dict[str, Any], paused: bool | None, reset: bool
) -> None:
    db.effects.work = True
    db.run(_CHANGE, name=name, limits=limits, paused=paused, reset=reset)


_SHORTEN = Statement(
    "shorten_rate_uses",
    """
    WITH ends AS MATERIALIZED (
        SELECT dbos_now() + %(own)s::bigint AS own, dbos_now() + %(keyed)s::bigint AS keyed
    )
    UPDATE dbos_rate_uses SET expires_at = CASE partition_key WHEN '' THEN own ELSE keyed END
    FROM ends
    WHERE queue_name = %(queue)s::text
        AND expires_at > CASE partition_key WHEN '' THEN own ELSE keyed END
    """,
)


def shorten_rate_uses(db: Database, queue: str, own: int | None, keyed: int | None) -> None:
    """No start counts for longer than the period now in force. Needs the queue's lock."""
    db.run(_SHORTEN, queue=queue, own=own, keyed=keyed)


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
    """How many live workflows the queue has, and whether it was deleted."""
    live, deleted = db.run(_DELETE, name=name)[0]
    return live, deleted


_HELD_AGAINST = Statement(
    "partition_held_by_waiter",
    f"""
    WITH RECURSIVE line AS (
        SELECT workflow_uuid, parent_workflow_id, queue_name, queue_partition_key
        FROM dbos_workflow_status WHERE workflow_uuid = %(waiter)s::text
        UNION
        SELECT up.* FROM line, LATERAL (
            SELECT workflow_uuid, parent_workflow_id, queue_name, queue_partition_key
            FROM dbos_workflow_status w
            WHERE workflow_uuid = line.parent_workflow_id AND {STATE} IN {LIVE} LIMIT 1
        ) up
    )
    SELECT target.workflow_uuid, line.workflow_uuid, line.queue_name, line.queue_partition_key
    FROM (SELECT * FROM dbos_workflow_status WHERE workflow_uuid = {among("ids")} OFFSET 0) target
    JOIN line USING (queue_name, queue_partition_key)
    JOIN dbos_queues q ON q.name = line.queue_name
    WHERE (coalesce(q.declared, '{{}}') || q.overrides) ->> 'partition_concurrency' IS NOT NULL
        AND (target.started_at_epoch_ms IS NULL OR target.parent_workflow_id = %(waiter)s::text)
    LIMIT 1
    """,
)


def partition_held_by_waiter(
    db: Database, waiter: str, ids: list[str]
) -> tuple[str, str, str, str] | None:
    """One of ``ids`` that needs a partition which the waiter, or an ancestor of it, holds.

    Returns that id, the holder, the queue and the partition.
    """
    return next(iter(db.run(_HELD_AGAINST, waiter=waiter, ids=ids)), None)
