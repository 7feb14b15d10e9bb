"""Commits a body's small writes in the same batches as checkpoints.

``set_event``, ``write_stream`` and ``send`` each write a row or two, and nearly always succeed. A
transaction for each would take a session, two round trips and an fsync. So each of them has a
*batched form*: one statement that checks ownership, does the work and saves the checkpoint, for
many workflows at once.

A batched form covers only the plain case. It *declines* any other, such as a closed stream, and
the call is then made in a transaction of its own, which finds out what is wrong.
"""

from typing import NamedTuple

import psycopg

from ..db.ownership import NotWritten, Write, owned_batch
from ..db.statements import Database, Row
from . import checkpoints
from .durable_call import DurableCall
from .outcomes import Outcome

#: The classes of SQLSTATE that one call can cause: by its data, a constraint, a limit or a lock.
_ONE_CALLS_ERRORS = ("22", "23", "54", "55")


class BatchedForm:
    """The statement that makes one kind of call for many runs. It is a ``BatchWriter``.

    ``columns`` declares a call's values, among them ``target``, the workflow that it changes.
    ``checks`` is a query that adds two columns to each row of ``owned``: ``is_plain`` is false for
    a call to decline, and ``wakes`` is true if somebody may be waiting for the change. ``writes``
    is one or more CTEs, which read the plain rows from ``calls``.
    """

    def __init__(self, name: str, columns: str, checks: str, writes: str) -> None:
        self._statement = owned_batch(
            name,
            f"{checkpoints.COLUMNS}, {columns}",
            f"""
            checked AS MATERIALIZED (
                -- An open @transaction step may have written the same row. The batch must not wait.
                SELECT *, set_config('lock_timeout', '10ms', true) FROM ({checks}) c
            ),
            calls AS NOT MATERIALIZED (SELECT * FROM checked WHERE is_plain),
            -- If a write is sent again after a lost answer, its checkpoint makes this fail.
            saved AS ({checkpoints.INSERT_CHECKPOINTS} FROM calls),
            woken AS (
                INSERT INTO dbos_wakeups (workflow_uuid) SELECT target FROM calls WHERE wakes
            ),
            {writes}
            """,
            more_answers="""
                SELECT n - 1, CASE WHEN is_plain THEN 'wakes' ELSE 'declined' END
                FROM checked WHERE wakes OR NOT is_plain
            """,
        )

    def __call__(self, db: Database, rows: list[Write]) -> dict[int, NotWritten]:
        missed, checked = {}, [row["after"].copy() for row in rows]
        for index, word in self._run(db, rows):
            if word == "wakes":
                db.effects.new_work = True
            elif word == "declined" and "may_be_written" not in rows[index]:
                rows[index]["is_declined"] = True
            elif word != "watched":
                # A declined call that an earlier try may have made is settled by a replay.
                missed[index] = NotWritten.BUSY if word == "busy" else NotWritten.NOT_OWNER
        for index, row in enumerate(rows):
            if index not in missed and "is_declined" not in row:
                row["after"].replace(checked[index], row["step"])
                db.effects.changed.append(row["target"])
        return missed

    def _run(self, db: Database, rows: list[Write]) -> list[Row]:
        try:
            return db.run(self._statement, rows=rows)
        except psycopg.Error as error:
            if not (error.sqlstate or "").startswith(_ONE_CALLS_ERRORS):
                for row in rows:
                    row["may_be_written"] = True
            elif len(rows) == 1:
                return [(0, "declined")]
            raise


class BatchedCall(NamedTuple):
    """A batched call is a form, its values for one call, and what that call then returns."""

    form: BatchedForm
    values: Write
    result: object = None


async def try_batched(call: DurableCall, name: str, batched: BatchedCall) -> Outcome | None:
    """Makes a body's call in a batch. After None, it must be made in a transaction."""
    run = call.body
    # A body with tasks could put two calls on one stream or event in the same batch.
    if not run.host.batches_writes or run.scheduler is not None or not run.may_work():
        return None
    now, outcome = run.now(), Outcome.of(batched.result)
    row = checkpoints.checkpoint(call.id, name, outcome, now, now, call.fingerprint())
    row |= batched.values
    await call.save(batched.form, row)
    return None if "is_declined" in row else outcome
