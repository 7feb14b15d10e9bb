"""Heartbeats, and taking over from workers that have none."""

from typing import NamedTuple

from ..conf import config
from ..db.statements import Database, Statement, among

#: A worker whose database session is gone too is dead after this long, whatever its lease.
SESSIONLESS_MS = 4000
#: After an outage, everybody gets this long to come back before anybody is declared dead.
GRACE_MS = 5000


def transaction_tag(worker: str) -> str:
    """The ``application_name`` of a worker's open transactions."""
    return f"dbos {worker[-50:]}"


_HOLD_SESSION = Statement("hold_session", "SELECT pg_try_advisory_lock(%(key)s::bigint)")


def hold_session(db: Database, key: int) -> bool:
    return bool(db.run(_HOLD_SESSION, key=key)[0][0])


_REGISTER = Statement(
    "register_worker",
    """
    INSERT INTO dbos_workers (
        id, host, pid, application_name, application_version, queues, workflow_names, concurrency,
        lease_ms
    )
    VALUES (
        %(id)s::text, %(host)s::text, %(pid)s::int, %(app)s::text, %(version)s::text,
        %(queues)s::jsonb, %(names)s::jsonb, %(concurrency)s::int, %(lease)s::bigint
    )
    ON CONFLICT DO NOTHING
    """,
)


def register(db: Database, id: str, **about: object) -> None:
    settings = config()
    about |= {"app": settings.app_name, "version": settings.app_version}
    db.run(_REGISTER, id=id, lease=settings.lease_ms, **about)


class HeartbeatResult(NamedTuple):
    #: False if this worker has been declared dead.
    known: bool
    #: How long until the first of the others can be, unless it beats again.
    next_death_ms: int | None
    #: One of the others has lost its session or missed a beat.
    dying: bool


# Trying for another worker's lock succeeds only if the session that held it is gone.
_DIES_AT = f"""
    greatest(
        heartbeat_at + CASE
            WHEN pg_try_advisory_xact_lock_shared(session_lock)
            THEN least(lease_ms, {SESSIONLESS_MS}) ELSE lease_ms
        END,
        (extract(epoch FROM pg_postmaster_start_time()) * 1000)::bigint + {GRACE_MS}
    )
"""

_BEAT = Statement(
    "heartbeat",
    f"""
    WITH renewed AS (
        UPDATE dbos_workers SET
            heartbeat_at = dbos_now(), running = %(running)s::int, stopping = %(stopping)s::bool,
            stalled_ms = %(stalled_ms)s::bigint, session_lock = %(session_lock)s::bigint
        WHERE id = %(id)s::text RETURNING id
    )
    SELECT EXISTS (SELECT FROM renewed), min({_DIES_AT}) - dbos_now(), bool_or(
        heartbeat_at < dbos_now() - 2500 OR pg_try_advisory_xact_lock_shared(session_lock)
    ) IS TRUE
    FROM dbos_workers WHERE id <> %(id)s::text
    """,
)


def beat(db: Database, id: str, **state: object) -> HeartbeatResult:
    return HeartbeatResult(*db.run(_BEAT, id=id, **state)[0])


_BURY = Statement(
    "bury_workers",
    f"""
    DELETE FROM dbos_workers WHERE id IN (
        SELECT id FROM dbos_workers WHERE id <> %(id)s::text AND {_DIES_AT} <= dbos_now()
        FOR UPDATE SKIP LOCKED
    )
    RETURNING id
    """,
)

_END_SESSIONS = Statement(
    "end_sessions",
    f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = {among("tags")} AND datname = current_database()
        AND usename = current_user
    """,
)


def remove_dead_workers(db: Database, id: str) -> list[str]:
    """Declares silent workers dead, and ends the transactions that a frozen one left open."""
    dead = [row[0] for row in db.run(_BURY, id=id)]
    if dead:
        db.run(_END_SESSIONS, tags=[transaction_tag(worker) for worker in dead])
    return dead


_TAKE_OVER = Statement(
    "take_over",
    """
    UPDATE dbos_workflow_status SET
        status = 'ENQUEUED', owner_xid = NULL, updated_at = dbos_now(),
        recovery_attempts = coalesce(recovery_attempts, 0) + 1
    WHERE workflow_uuid = ANY(ARRAY(
        SELECT workflow_uuid FROM dbos_workflow_status w
        WHERE status = 'PENDING' AND NOT EXISTS (SELECT FROM dbos_workers WHERE id = w.executor_id)
            -- A row claimed since this statement's snapshot may belong to a worker newer than it.
            AND owner_xid IS NOT DISTINCT FROM (
                SELECT owner_xid FROM dbos_workflow_status WHERE workflow_uuid = w.workflow_uuid
            )
        FOR NO KEY UPDATE SKIP LOCKED
    ))
    RETURNING workflow_uuid
    """,
)


def take_over(db: Database) -> list[str]:
    """Requeues the running workflows of workers that no longer exist."""
    ids = [row[0] for row in db.run(_TAKE_OVER)]
    if ids:
        db.effects.work = db.effects.aborted = True
    return ids


_OWNED = Statement(
    "owned",
    """
    SELECT workflow_uuid, owner_xid FROM dbos_workflow_status
    WHERE status = 'PENDING' AND executor_id = %(id)s::text
    """,
)


def owned(db: Database, id: str) -> set[tuple[str, str]]:
    """Each workflow that the worker owns, with its token."""
    return set(db.run(_OWNED, id=id))


_UNREGISTER = Statement("unregister_worker", "DELETE FROM dbos_workers WHERE id = %(id)s::text")


def unregister(db: Database, id: str) -> None:
    db.run(_UNREGISTER, id=id)
