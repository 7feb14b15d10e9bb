"""Putting parked and delayed workflows back on their queues."""

from ..db.statements import LIVE, STATE, Database, Statement, each
from .outcomes import STREAM_CLOSED
from .releases import WaitTarget

BATCH = 2000

#: The row goes back to its queue. A debounced one stops absorbing calls.
READY = """
    status = 'ENQUEUED', updated_at = (SELECT dbos_now()), delay_until_epoch_ms = NULL,
    suspend_key = NULL, reason = NULL, detail = NULL,
    deduplication_id = CASE WHEN is_debounced THEN NULL ELSE deduplication_id END
"""


def _waking(name: str, selection: str) -> Statement:
    return Statement(
        name,
        f"""
        WITH woken AS (
            UPDATE dbos_workflow_status SET {READY} WHERE workflow_uuid = ANY(ARRAY({selection}))
            RETURNING workflow_uuid
        ),
        forgotten AS (
            DELETE FROM dbos_waiters WHERE workflow_uuid = ANY(ARRAY(SELECT * FROM woken))
        )
        SELECT count(*) FROM woken
        """,
    )


def _wake(db: Database, statement: Statement, **parameters: object) -> int:
    count: int = db.run(statement, **parameters)[0][0]
    db.effects.work |= count > 0
    return count


_FIRE_TIMERS = _waking(
    "fire_timers",
    f"""
    SELECT workflow_uuid FROM dbos_workflow_status
    WHERE status IN ('DELAYED', 'SUSPENDED') AND delay_until_epoch_ms <= (SELECT dbos_now())
    ORDER BY delay_until_epoch_ms LIMIT {BATCH} FOR NO KEY UPDATE SKIP LOCKED
    """,
)


def fire_timers(db: Database) -> int:
    return _wake(db, _FIRE_TIMERS)


# The waits that the oldest wake-ups concern, and whether their workflows' rows could be locked.
_TAKE = Statement(
    "take_wakeups",
    f"""
    WITH taken AS (
        DELETE FROM dbos_wakeups WHERE id = ANY(ARRAY(
            SELECT id FROM dbos_wakeups ORDER BY id LIMIT {BATCH} FOR UPDATE SKIP LOCKED
        ))
        RETURNING workflow_uuid, own
    ),
    concerned AS MATERIALIZED (
        SELECT waiter.workflow_uuid, json_agg(waiter.id) AS waits
        FROM (SELECT DISTINCT * FROM taken) t, LATERAL (
            SELECT id, workflow_uuid FROM dbos_waiters
            WHERE t.own AND workflow_uuid = t.workflow_uuid
            UNION ALL
            SELECT id, workflow_uuid FROM dbos_waiters
            WHERE NOT t.own AND target_uuid = t.workflow_uuid
            OFFSET 0
        ) waiter
        GROUP BY waiter.workflow_uuid
    )
    SELECT c.workflow_uuid, c.waits, (
        SELECT true FROM dbos_workflow_status WHERE workflow_uuid = c.workflow_uuid
        FOR NO KEY UPDATE SKIP LOCKED
    ), EXISTS (SELECT FROM dbos_workflow_status WHERE workflow_uuid = c.workflow_uuid OFFSET 0)
    FROM concerned c
    """,
)

# For the wait ``t``, with its target's status. An ended or missing target ends every kind of wait.
_IS_OVER = f"""
    coalesce(t.status NOT IN {LIVE}, true) OR CASE t.kind
        WHEN 'message' THEN EXISTS (
            SELECT FROM dbos_notifications
            WHERE destination_uuid = t.target_uuid AND topic = t.key AND NOT consumed OFFSET 0
        )
        WHEN 'event' THEN EXISTS (
            SELECT FROM dbos_workflow_events
            WHERE workflow_uuid = t.target_uuid AND key = t.key OFFSET 0
        )
        WHEN 'stream' THEN EXISTS (
            SELECT FROM dbos_streams
            WHERE workflow_uuid = t.target_uuid AND key = t.key AND "offset" >= t.stream_offset
            OFFSET 0
        ) OR (
            SELECT value = '{STREAM_CLOSED.text}' FROM dbos_streams
            WHERE workflow_uuid = t.target_uuid AND key = t.key ORDER BY "offset" DESC LIMIT 1
        )
    END
"""

_SETTLE = Statement(
    "settle_waits",
    f"""
    WITH target AS MATERIALIZED (
        -- A target that was deleted and started again has lost its flag, and will tell nobody of
        -- its changes. The waiter wakes to flag it, unless it is about to look again anyway.
        SELECT wait.*, w.status, coalesce(kind <> 'message' AND NOT w.flagged AND (
            SELECT delay_until_epoch_ms <= dbos_now() + 500 FROM dbos_workflow_status
            WHERE workflow_uuid = wait.workflow_uuid
        ) IS NOT TRUE AND w.status IN {LIVE}, false) AS replaced
        FROM {each("waits")} given,
            LATERAL (SELECT * FROM dbos_waiters WHERE id = given::bigint LIMIT 1) wait
            LEFT JOIN LATERAL (
                SELECT status,
                    (awaited OR parent_workflow_id = wait.workflow_uuid) IS TRUE AS flagged
                FROM dbos_workflow_status WHERE workflow_uuid = wait.target_uuid LIMIT 1
            ) w ON true
    ),
    settled AS MATERIALIZED (
        SELECT * FROM target t
        WHERE replaced OR {_IS_OVER}
    ),
    forgotten AS (DELETE FROM dbos_waiters WHERE id = ANY(ARRAY(SELECT id FROM settled)))
    SELECT DISTINCT workflow_uuid,
        CASE WHEN NOT (replaced OR fail_fast AND status IS DISTINCT FROM 'SUCCESS') THEN batch END
    FROM settled
    """,
)

_WAKE = _waking(
    "wake",
    f"""
    SELECT r.id FROM json_to_recordset(%(settled)s::json) AS r(id text, batch int)
    WHERE (SELECT {STATE} = 'SUSPENDED' FROM dbos_workflow_status w WHERE w.workflow_uuid = r.id)
        AND NOT EXISTS (
            SELECT FROM dbos_waiters WHERE workflow_uuid = r.id AND batch = r.batch OFFSET 0
        )
    """,
)

_LOOK_AGAIN = Statement(
    "look_again",
    f"INSERT INTO dbos_wakeups (workflow_uuid, own) SELECT id, true FROM {each('ids')} id",
)


def deliver(db: Database) -> int:
    """Handles a batch of wake-ups. Returns how many workflows woke."""
    with db.transaction():
        waits: list[int] = []
        held: list[str] = []
        for id, its_waits, locked, exists in db.run(_TAKE):
            if locked or not exists:
                waits += its_waits
            else:
                held.append(id)
        if held:
            db.run(_LOOK_AGAIN, ids=held)
        # These are later statements than the locks, so two workers that each settle one of a
        # batch's last two waits cannot each believe that the other's is still open.
        settled = db.run(_SETTLE, waits=waits) if waits else []
        if not settled:
            return 0
        return _wake(db, _WAKE, settled=[{"id": id, "batch": batch} for id, batch in settled])


_WHICH_ARE_OVER = Statement(
    "waits_over",
    f"""
    WITH given AS MATERIALIZED (
        SELECT r.*, (SELECT status FROM dbos_workflow_status WHERE workflow_uuid = r.target_uuid)
        FROM ROWS FROM (
            json_to_recordset(%(waits)s::json)
            AS (kind text, target text, key text, stream_offset int)
        ) WITH ORDINALITY AS r(kind, target_uuid, key, stream_offset, n)
    )
    SELECT n - 1 FROM given t
    WHERE CASE WHEN kind = 'start' THEN status IS NOT NULL ELSE {_IS_OVER} END
    """,
)


def which_are_over(db: Database, waits: list[WaitTarget]) -> list[int]:
    """For waiters in memory, which have no rows. Returns indexes."""
    return [index for (index,) in db.run(_WHICH_ARE_OVER, waits=waits)]
