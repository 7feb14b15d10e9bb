"""The engine's one clock: the database's, plus an offset that only tests set."""

from .statements import Database, Statement

_NOW = Statement("now", "SELECT dbos_now()")


def now(db: Database) -> int:
    """In epoch milliseconds."""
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
    """Only forwards, and only for this session. A rollback moves it back."""
    db.run(_MOVE, moment=moment)
