"""Makes Postgres use its indexes for bulk operations, even when its statistics are misleading."""

from collections.abc import Iterator
from contextlib import contextmanager

from .statements import Database, Statement

#: For up to this many workflows even the worst plan is cheap, so ``force_indexes`` is not needed.
FEW = 50

_SETTINGS = ("enable_seqscan", "jit")

_READ = Statement(
    "read_planner", "SELECT " + ", ".join(f"current_setting('{name}')" for name in _SETTINGS)
)
_SET = Statement(
    "set_planner",
    "SELECT " + ", ".join(f"set_config('{name}', %({name})s::text, true)" for name in _SETTINGS),
)
_REPLAN = Statement("replan", "DISCARD PLANS")


@contextmanager
def force_indexes(db: Database, wanted: bool = True) -> Iterator[None]:
    """Turns off sequential scans and JIT compilation for the duration of the block.

    Statistics that were gathered while a table was empty, or held one large tree of workflows, make
    a scan look cheap. A scan for each of n ids then takes quadratic time. The triggers behind
    foreign keys cache such plans too, so cached plans are discarded.

    Use it inside a transaction or a savepoint: after an error, the rollback restores the settings.
    """
    if not wanted:
        yield
        return
    before = dict(zip(_SETTINGS, db.run(_READ)[0], strict=True))
    if before["enable_seqscan"] == "off":
        yield
        return
    db.run(_SET, **dict.fromkeys(_SETTINGS, "off"))
    db.run(_REPLAN)
    yield
    # Restore the settings now, because the transaction may belong to a view with more queries to
    # run.
    db.run(_SET, **before)
