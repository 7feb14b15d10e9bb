"""Puts suspended and delayed workflows back on their queues, when their waits are over.

A suspended workflow has a row in ``dbos_waiters`` for each thing that it waits for. Code that
changes such a thing does not update the waiting workflow, because that would keep its row locked
for as long as, say, a view's transaction lasts. It inserts a row into ``dbos_wakeups`` instead.
Workers call ``deliver`` to take those wake-ups, check the waits concerned and wake the workflows.
"""

from collections.abc import Callable
from functools import partial

from ..db.statements import LIVE, STATUS_NO_INDEX, Database, Statement, each
from . import reporting
from .outcomes import STREAM_CLOSED
from .releases import WaitTarget

#: The most timers or wake-ups that one statement handles.
BATCH = 2000

#: The assignments that put a workflow back on its queue. A debounced workflow gives up its key, so
#: that later calls start a new one.
READY = """
    status = 'ENQUEUED', updated_at = (SELECT dbos_now()), delay_until_epoch_ms = NULL,
    suspend_key = NULL, reason = NULL, detail = NULL,
    deduplication_id = CASE WHEN is_debounced THEN NULL ELSE deduplication_id END
"""

#: The condition that ``recv`` can take a row of ``dbos_notifications``. A request cannot be taken
#: after its timeout.
RECEIVABLE = "NOT consumed AND (request_state = 'open' AND expires_at <= dbos_now()) IS NOT TRUE"


def _wake_statement(name: str, selection: str) -> Statement:
    """Builds a statement that wakes the workflows whose ids the query ``selection`` returns."""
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
    db.effects.new_work |= count > 0
    return count


_FIRE_TIMERS = _wake_statement(
    "fire_timers",
    f"""
    SELECT workflow_uuid FROM dbos_workflow_status
    WHERE status IN ('DELAYED', 'SUSPENDED') AND delay_until_epoch_ms <= (SELECT dbos_now())
    ORDER BY delay_until_epoch_ms LIMIT {BATCH} FOR NO KEY UPDATE SKIP LOCKED
    """,
)


def fire_timers(db: Database) -> int:
    """Wakes a batch of workflows whose wake-up time has come, and returns how many."""
    return _wake(db, _FIRE_TIMERS)


# Deletes the oldest wake-ups. For each waiting workflow that they concern, it returns the id, the
# ids of the waits, whether its row could be locked, and whether the row exists. For each map
# whose items they concern, it returns the id alone. For each that reports a stock client's cancel,
# it returns the workflow's id, and its name in the place of the waits.
_TAKE = Statement(
    "take_wakeups",
    f"""
    WITH taken AS (
        DELETE FROM dbos_wakeups WHERE id = ANY(ARRAY(
            SELECT id FROM dbos_wakeups ORDER BY id LIMIT {BATCH} FOR UPDATE SKIP LOCKED
        ))
        RETURNING workflow_uuid, own, cancelled_name
    ),
    concerned AS MATERIALIZED (
        SELECT waiter.workflow_uuid, json_agg(waiter.id) AS waits
        FROM (SELECT DISTINCT workflow_uuid, own FROM taken) t, LATERAL (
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
    UNION ALL (
        SELECT map_id, NULL, NULL, NULL FROM (
            SELECT DISTINCT substring(workflow_uuid FROM '^(.*-map-[0-9a-f]{{8}})-[0-9]+$')
            FROM taken WHERE NOT own AND strpos(workflow_uuid, '-map-') > 0
        ) maps(map_id)
        WHERE map_id IS NOT NULL
    )
    UNION ALL
    SELECT workflow_uuid, to_json(cancelled_name), NULL, NULL FROM taken
    WHERE cancelled_name IS NOT NULL
    """,
)

# The condition that a wait is over. ``t`` is its row, with the status of the workflow that it waits
# for (the target). Every kind of wait is over if the target has ended or does not exist.
_IS_OVER = f"""
    coalesce(t.status NOT IN {LIVE}, true) OR CASE t.kind
        WHEN 'message' THEN EXISTS (
            SELECT FROM dbos_notifications
            WHERE destination_uuid = t.target_uuid AND topic = t.key AND {RECEIVABLE} OFFSET 0
        )
        WHEN 'answer' THEN NOT EXISTS (
            SELECT FROM dbos_notifications
            WHERE message_uuid = t.key AND request_state IN ('open', 'taken') OFFSET 0
        )
        WHEN 'map' THEN (SELECT is_over FROM dbos_maps WHERE id = t.key)
        WHEN 'event' THEN EXISTS (
            SELECT FROM dbos_workflow_events
            WHERE workflow_uuid = t.target_uuid AND key = t.key OFFSET 0
        )
        WHEN 'stream' THEN (
            SELECT "offset" >= t.stream_offset OR value = '{STREAM_CLOSED.text}' FROM dbos_streams
            WHERE workflow_uuid = t.target_uuid AND key = t.key ORDER BY "offset" DESC LIMIT 1
        )
    END
"""

# Deletes those of the given waits that are over. It returns each one's workflow, with the batch
# that must be finished too before the workflow wakes, or NULL to wake it now.
_FINISH_WAITS = Statement(
    "finish_waits",
    f"""
    WITH target AS MATERIALIZED (
        -- A target that was deleted and started again has lost its awaited flag, so its changes no
        -- longer insert wake-ups. Wake the waiter to set the flag again, unless its timer is about
        -- to wake it anyway. A wait for a message needs no flag: its target is the waiter itself,
        -- and a send inserts a wake-up without looking at the flag.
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
    finished AS MATERIALIZED (
        SELECT * FROM target t
        WHERE replaced OR {_IS_OVER}
    ),
    forgotten AS (DELETE FROM dbos_waiters WHERE id = ANY(ARRAY(SELECT id FROM finished)))
    SELECT DISTINCT workflow_uuid,
        CASE WHEN NOT (replaced OR fail_fast AND status IS DISTINCT FROM 'SUCCESS') THEN batch END
    FROM finished
    """,
)

_WAKE = _wake_statement(
    "wake",
    f"""
    SELECT r.id FROM json_to_recordset(%(finished)s::json) AS r(id text, batch int)
    WHERE (
            SELECT {STATUS_NO_INDEX} = 'SUSPENDED' FROM dbos_workflow_status w
            WHERE w.workflow_uuid = r.id
        )
        AND NOT EXISTS (
            SELECT FROM dbos_waiters WHERE workflow_uuid = r.id AND batch = r.batch OFFSET 0
        )
    """,
)

_LOOK_AGAIN = Statement(
    "look_again",
    f"INSERT INTO dbos_wakeups (workflow_uuid, own) SELECT id, true FROM {each('ids')} id",
)


def deliver(db: Database, advance_maps: Callable[[Database, list[str]], int]) -> int:
    """Handles a batch of wake-ups, and returns how many workflows and maps they have moved."""
    cancels: list[Callable[[], None]] = []
    with db.transaction():
        waits: list[int] = []
        held: list[str] = []
        maps: list[str] = []
        for id, its_waits, locked, exists in db.run(_TAKE):
            if its_waits is None:
                maps.append(id)
            elif isinstance(name := its_waits, str):
                cancels.append(partial(reporting.cancelled, id, name))
            elif locked or not exists:
                waits += its_waits
            else:
                held.append(id)
        moved = advance_maps(db, maps) if maps else 0
        # Another transaction has locked these workflows, so leave new wake-ups for a later pass.
        if held:
            db.run(_LOOK_AGAIN, ids=held)
        # This must be a later statement than the one that took the locks, so that it sees what
        # their previous holder committed. Otherwise two workers that each finish one of a batch's
        # last two waits could both think that the other wait is still open.
        if finished := db.run(_FINISH_WAITS, waits=waits) if waits else []:
            woken = [{"id": id, "batch": batch} for id, batch in finished]
            moved += _wake(db, _WAKE, finished=woken)
    db.effects.reports += cancels
    return moved


# A wait whose workflow is locked stays as it is, for the caller's next pass.
_FINISH_GIVEN = Statement(
    "finish_given_waits",
    """
    WITH given AS MATERIALIZED (
        SELECT r.id, r.failed FROM json_to_recordset(%(waits)s::json) AS r(id bigint, failed bool)
        WHERE (
            SELECT true FROM dbos_workflow_status
            WHERE workflow_uuid = (SELECT workflow_uuid FROM dbos_waiters WHERE id = r.id)
            FOR NO KEY UPDATE SKIP LOCKED
        )
    )
    DELETE FROM dbos_waiters WHERE id = ANY(ARRAY(SELECT id FROM given))
    RETURNING workflow_uuid,
        CASE WHEN NOT (fail_fast AND id IN (SELECT id FROM given WHERE failed)) THEN batch END
    """,
)


def finish(db: Database, waits: dict[int, bool]) -> int:
    """Ends waits that no wake-up announces, and returns how many.

    ``waits`` says, by the id of each one's row, whether what it waited for has failed.
    """
    with db.transaction():
        given = [{"id": id, "failed": failed} for id, failed in waits.items()]
        finished = db.run(_FINISH_GIVEN, waits=given)
        # As in ``deliver``, this must be a later statement than the one that took the locks.
        _wake(db, _WAKE, finished=[{"id": id, "batch": batch} for id, batch in set(finished)])
        return len(finished)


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
    """Returns the indexes of the waits that are over. It serves waits outside a body."""
    return [index for (index,) in db.run(_WHICH_ARE_OVER, waits=waits)]
