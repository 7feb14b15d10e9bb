"""Prunes old workflows on request, for ``manage.py workflows prune``."""

from collections.abc import Callable
from contextlib import closing

from ..db.django_connection import DjangoConnection, engine_connection
from ..db.worker_connection import WorkerConnection
from . import chores
from .retention import PrunePass


def prune(cutoff: int, *, dry_run: bool, on_progress: Callable[[PrunePass], None]) -> PrunePass:
    """Deletes the trees that ended by ``cutoff``. Returns the finished pass, with its counts."""
    with closing(WorkerConnection("prune")) as own_connection:
        # Inside a transaction, such as a TestCase's, only Django's connection sees the rows.
        db = DjangoConnection() if engine_connection().in_atomic_block else own_connection
        pruning = PrunePass(db, dry_run=dry_run)
        while pruning.advance(cutoff):
            on_progress(pruning)
        if not dry_run:
            chores.do_all(db)
    return pruning
