"""Works out how many database connections a worker may hold.

The workers share equally what the server has, less what other clients use and a reserve that those
can grow into. Each heartbeat works it out again, so the workers make room as the web grows, or as a
rolling deploy doubles their number.
"""

from typing import NamedTuple

from ..db.statements import Database, Statement

#: An executor needs a listener, a session for the engine and one for steps.
PER_EXECUTOR = 3
#: A worker needs one executor and its heartbeat. It takes these even from a crowded server.
MINIMUM = PER_EXECUTOR + 1
_MAXIMUM = 64
_RESERVE = 0.3

# The server, the database and the role can each have a limit. Any role can see these columns of
# pg_stat_activity. Workers of an older release report no number, and count as other clients.
_MEASURE = Statement(
    "measure_connections",
    """
    WITH sessions AS (
        SELECT count(*) AS all_of_them,
            count(*) FILTER (WHERE datname = current_database()) AS of_database,
            count(*) FILTER (WHERE usename = session_user) AS of_role
        FROM pg_stat_activity WHERE datid IS NOT NULL AND usesysid IS NOT NULL
    )
    SELECT limits.*, workers.* FROM sessions, LATERAL (
        SELECT current_setting('max_connections')::int
            - current_setting('superuser_reserved_connections')::int
            - coalesce(current_setting('reserved_connections', true)::int, 0), all_of_them
        UNION ALL
        SELECT datconnlimit, of_database FROM pg_database
        WHERE datname = current_database() AND datconnlimit >= 0
        UNION ALL
        SELECT rolconnlimit, of_role FROM pg_roles
        WHERE rolname = session_user AND rolconnlimit >= 0
    ) limits, (
        SELECT greatest(count(connections), 1), coalesce(sum(connections), 0) FROM dbos_workers
    ) workers
    """,
)


class Budget(NamedTuple):
    """A budget says what one worker may hold now."""

    connections: int
    #: How many more this worker could open, for a while, and still leave half the reserve.
    spare: int


def measure(db: Database, held: int) -> Budget:
    """``held`` is how many connections this worker has open."""
    budgets = [_within(held, *row) for row in db.run(_MEASURE)]
    return Budget(min(b.connections for b in budgets), min(b.spare for b in budgets))


def _within(held: int, limit: int, used: int, workers: int, used_by_workers: int) -> Budget:
    reserve = limit * _RESERVE
    share = (limit - reserve - max(used - used_by_workers, 0)) // workers
    # Other workers may still hold more than their share, until their steps end.
    spare = max((limit - used - reserve / 2) // workers, 0)
    return Budget(int(min(share, held + spare, _MAXIMUM)), int(spare))


def split(connections: int) -> tuple[int, int]:
    """Divides an executor's connections, less its listener's, between the engine and steps."""
    engine = 1 if connections < 7 else 2 if connections < 12 else 3
    return engine, max(connections - 1 - engine, 1)
