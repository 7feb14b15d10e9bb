"""Keeping work on many workflows linear, whatever the planner's statistics say."""

from collections.abc import Iterator
from contextlib import contextmanager

from .statements import Database, Statement

#: Up to this many workflows, even the worst plan costs little.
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
def by_index(db: Database, wanted: bool = True) -> Iterator[None]:
    """Inside a transaction or savepoint, whose rollback restores the settings after an error.

    Statistics from when a table was empty, or held one big family, make a scan look cheap, and a
    scan for each of n ids is quadratic. Foreign keys' triggers keep such plans too.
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
    # The transaction may be a view's, with queries of its own still to come.
    db.run(_SET, **before)
