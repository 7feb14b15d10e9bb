"""``prune``."""

import time
from argparse import ArgumentParser, Namespace
from contextlib import closing

from ... import arguments
from ...conf import config
from ...db.django_connection import DjangoConnection, engine_connection
from ...db.worker_connection import WorkerConnection
from ...errors import InvalidArgument
from ...features.retention import PrunePass
from ...formatting import counted
from . import times
from .base import Answer, Progress, Subcommand
from .display import local, moment

_PROGRESS_SECONDS = 2


class Prune(Subcommand):
    """Deletes the trees of workflows that ended long ago, in small batches."""

    name = "prune"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--older-than",
            "--before",
            metavar="WHEN",
            help="An age such as 30d, or a date. Default: DBOS['RETENTION'].",
        )
        parser.add_argument("--dry-run", action="store_true", help="Only count.")

    def run(self, options: Namespace, progress: Progress) -> Answer:
        cutoff = self._cutoff(options.older_than)
        verb = "Would delete" if options.dry_run else "Deleted"
        with closing(WorkerConnection("prune")) as link:
            # Only the caller's own connection sees the rows of a TestCase.
            db = DjangoConnection() if engine_connection().in_atomic_block else link
            walk = PrunePass(db, dry_run=options.dry_run)
            told_at = -float("inf")
            while walk.advance(cutoff):
                if time.monotonic() > told_at + _PROGRESS_SECONDS:
                    told_at = time.monotonic()
                    progress(f"{verb} {walk.deleted:,}, up to {local(moment(walk.position))} ...")
        before = moment(cutoff)
        lines = [f"{verb} {counted(walk.deleted, 'workflow')} that ended before {local(before)}."]
        if (kept := walk.seen - walk.deleted) > 0:
            lines.append(f"Left {kept:,} whose trees are younger, in use or another application's.")
        data = {"before": before, "deleted": walk.deleted, "dry_run": options.dry_run}
        return Answer(data | {"left": max(kept, 0)}, lines)

    def _cutoff(self, text: str | None) -> int:
        if text is not None:
            cutoff = times.past(text, "--older-than")
        elif (retention := config().retention) is not None:
            cutoff = times.now() - retention
        else:
            raise InvalidArgument("Say what to prune: give --older-than, or set DBOS['RETENTION'].")
        if cutoff > times.now():
            raise InvalidArgument(
                f"--older-than: {text!r} is in the future. To prune all that has ended, write now."
            )
        return arguments.epoch_ms(cutoff, "--older-than")
