"""The same work under harder conditions: full tables, no statistics, a distant database."""

from collections.abc import Callable

from ..contenders.base import Engine, expect
from ..contenders.ours import Ours
from ..proxy import proxy
from ..rows import Figures
from . import backlogs

_TABLES = ("workflow_status", "workflow_input", "workflow_output", "operation_outputs")


def load_history(ours: Ours, size: int) -> Figures:
    """Leaves ``size`` ended workflows and a tenth as many suspended: copies of two real ones."""
    suspended = max(size // 10, 1)
    with ours.workers():
        ended_id, suspended_id = ours.start("three_steps", 0), ours.start("sleeper", 0)
        ours.wait_until(ours.is_idle)
    for table in _TABLES:
        _copy(ours, ours.prefix + table, ended_id, size - 1)
        _copy(ours, ours.prefix + table, suspended_id, suspended - 1)
    ours.db.execute("VACUUM ANALYZE")
    expect(
        "ended and suspended", (ours.count("SUCCESS"), ours.count("SUSPENDED")), (size, suspended)
    )
    return {}


def _copy(ours: Ours, table: str, id: str, count: int) -> None:
    columns = ours.value(
        """
        SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
        WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped
            AND attname <> 'workflow_uuid'
        """,
        table,
    )
    ours.db.execute(
        f"""
        WITH model AS MATERIALIZED (SELECT * FROM {table} WHERE workflow_uuid = %s)
        INSERT INTO {table} (workflow_uuid, {columns})
        SELECT overlay(workflow_uuid PLACING lpad(to_hex(number), 8, '0') FROM 25), {columns}
        FROM generate_series(1, %s) AS number, model
        """,
        [id, count],
    )


def without_statistics(ours: Ours, size: int) -> Figures:
    tables = "SELECT array_agg(relname::text) FROM pg_stat_user_tables"
    for table in ours.value(tables):
        ours.db.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = false)")
    figures = backlogs.drain(ours, size)
    analyzed = "SELECT count(*) FROM pg_stats WHERE schemaname = current_schema"
    expect("columns with statistics", ours.value(analyzed), 0)
    return figures


def distant(engine: Engine, size: int, measure: Callable[..., Figures]) -> Figures:
    """With 2 ms added to each of the worker's round trips."""
    with proxy(engine.db, delay=0.002) as detour:
        return measure(engine, size, via=detour.conninfo)
