"""The SQL for leases: registering a worker, renewing its lease, and taking over from a dead one."""

from typing import NamedTuple

from ..conf import config
from ..db.statements import STATUS_NO_INDEX, Database, Statement, among, each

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


class OtherWorker(NamedTuple):
    """This is what a heartbeat learns about another worker."""

    id: str
    #: The time of its latest beat, on the database's clock.
    beat_at: int
    lease_ms: int
    #: How long it has left unless it beats again.
    left_ms: int
    #: It has lost its session or missed a beat.
    dying: bool


class HeartbeatResult(NamedTuple):
    """This is the answer to a heartbeat."""

    #: False if this worker has been declared dead.
    known: bool
    others: list[OtherWorker]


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
            stalled_ms = %(stalled_ms)s::bigint, session_lock = %(session_lock)s::bigint,
            processes = %(processes)s::int, threads = %(threads)s::int,
            memory = %(memory)s::bigint, connections = %(connections)s::int
        WHERE id = %(id)s::text RETURNING id
    )
    SELECT EXISTS (SELECT FROM renewed), coalesce(json_agg(json_build_array(
        id, heartbeat_at, lease_ms, {_DIES_AT} - dbos_now(),
        (heartbeat_at < dbos_now() - 2500 OR pg_try_advisory_xact_lock_shared(session_lock)) IS TRUE
    )), '[]')
    FROM dbos_workers WHERE id <> %(id)s::text
    """,
)


def beat(db: Database, id: str, **state: object) -> HeartbeatResult:
    known, others = db.run(_BEAT, id=id, **state)[0]
    return HeartbeatResult(known, [OtherWorker(*other) for other in others])


_REMOVE_DEAD = Statement(
    "remove_dead_workers",
    f"""
    DELETE FROM dbos_workers WHERE id IN (
        SELECT id FROM dbos_workers WHERE id = {among("ids")} AND {_DIES_AT} <= dbos_now()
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
        AND usename = session_user
    """,
)


def remove_dead_workers(db: Database, ids: list[str]) -> list[str]:
    """Declares silent workers dead, and ends the transactions that a frozen one left open."""
    dead = [row[0] for row in db.run(_REMOVE_DEAD, ids=ids)]
    if dead:
        with db.transaction():
            # Sessions belong to the role that logged in, and an assumed role may not end them.
            db.set_local({"role": "none"})
            db.run(_END_SESSIONS, tags=[transaction_tag(worker) for worker in dead])
    return dead


_COUNT_A_CRASH = """
    status = 'ENQUEUED', owner_xid = NULL, updated_at = dbos_now(),
    recovery_attempts = coalesce(recovery_attempts, 0) + 1
"""

_TAKE_OVER = Statement(
    "take_over",
    f"""
    UPDATE dbos_workflow_status SET {_COUNT_A_CRASH}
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
        db.effects.new_work = db.effects.aborted = True
    return ids


_PROCESS = "split_part(owner_xid, '.', 1)"

_REQUEUE_CRASHED = Statement(
    "requeue_crashed",
    f"""
    UPDATE dbos_workflow_status SET {_COUNT_A_CRASH}
    WHERE workflow_uuid = ANY(ARRAY(
        SELECT workflow_uuid FROM dbos_workflow_status
        WHERE status = 'PENDING' AND executor_id = %(id)s::text
            AND NOT {_PROCESS} = {among("alive")}
        FOR NO KEY UPDATE SKIP LOCKED
    ))
    RETURNING workflow_uuid
    """,
)


def requeue_crashed(db: Database, id: str, alive: list[str]) -> int:
    """Requeues the running workflows of a worker's executors that are not among the ``alive``."""
    count = len(db.run(_REQUEUE_CRASHED, id=id, alive=alive))
    db.effects.new_work |= count > 0
    return count


_OWNED = Statement(
    "owned",
    f"""
    SELECT workflow_uuid, owner_xid FROM dbos_workflow_status
    WHERE status = 'PENDING' AND executor_id = %(id)s::text AND {_PROCESS} = %(process)s::text
    """,
)


def owned(db: Database, id: str, process: str) -> set[tuple[str, str]]:
    """Returns each workflow that one executor of the worker owns, with its owner token."""
    return set(db.run(_OWNED, id=id, process=process))


_RUNNING_AMONG = Statement(
    "running_among",
    f"""
    SELECT found.* FROM {each("ids")} id, LATERAL (
        SELECT workflow_uuid, owner_xid FROM dbos_workflow_status w
        WHERE workflow_uuid = id AND {STATUS_NO_INDEX} = 'PENDING' OFFSET 0
    ) found
    """,
)


def running_among(db: Database, ids: list[str]) -> set[tuple[str, str]]:
    """Returns each of these workflows that is running, with its owner token."""
    return set(db.run(_RUNNING_AMONG, ids=ids)) if ids else set()


_UNREGISTER = Statement("unregister_worker", "DELETE FROM dbos_workers WHERE id = %(id)s::text")


def unregister(db: Database, id: str) -> None:
    db.run(_UNREGISTER, id=id)
