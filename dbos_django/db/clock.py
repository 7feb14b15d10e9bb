"""Reads the database's clock, which all processes use so that they agree on the time.

The SQL function ``dbos_now()`` returns the server's time plus an offset that only tests set.
"""

from .statements import Database, Statement

_NOW = Statement("now", "SELECT dbos_now()")


def now(db: Database) -> int:
    """Returns the current time, in milliseconds since the epoch."""
    return int(db.run(_NOW)[0][0])


_MOVE = Statement(
    "move_clock",
    """
    SELECT set_config('dbos.clock_offset', (
        coalesce(nullif(current_setting('dbos.clock_offset', true), ''), '0')::bigint
        + greatest(%(moment)s::bigint - dbos_now(), 0)
    )::text, false)
    """,
)


def move_to(db: Database, moment: int) -> None:
    """Moves this session's clock forwards to ``moment``, for a test. A rollback undoes it."""
    db.run(_MOVE, moment=moment)
