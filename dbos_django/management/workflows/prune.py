"""Defines the ``prune`` subcommand."""

from argparse import ArgumentParser, Namespace

from ... import arguments
from ...conf import config
from ...errors import InvalidArgument
from ...features import manual_prune
from ...features.retention import PrunePass
from ...formatting import counted, local_time, stamp
from . import parse_time
from .base import Output, Progress, Subcommand, throttled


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

    def run(self, options: Namespace, progress: Progress) -> Output:
        cutoff = self._cutoff(options.older_than)
        verb = "Would delete" if options.dry_run else "Deleted"
        show = throttled(progress)

        def report(so_far: PrunePass) -> None:
            show(f"{verb} {so_far.deleted:,}, up to {stamp(local_time(so_far.position))} ...")

        pruned = manual_prune.prune(cutoff, dry_run=options.dry_run, on_progress=report)
        before = local_time(cutoff)
        lines = [f"{verb} {counted(pruned.deleted, 'workflow')} that ended before {stamp(before)}."]
        if (kept := pruned.seen - pruned.deleted) > 0:
            lines.append(f"Left {kept:,} whose trees are younger, in use or another application's.")
        data = {"before": before, "deleted": pruned.deleted, "dry_run": options.dry_run}
        return Output(data | {"left": max(kept, 0)}, lines)

    def _cutoff(self, text: str | None) -> int:
        if text is not None:
            cutoff = parse_time.past(text, "--older-than")
        elif (retention := config().retention) is not None:
            cutoff = parse_time.now() - retention
        else:
            raise InvalidArgument("Say what to prune: give --older-than, or set DBOS['RETENTION'].")
        if cutoff > parse_time.now():
            raise InvalidArgument(
                f"--older-than: {text!r} is in the future. To prune all that has ended, write now."
            )
        return arguments.epoch_ms(cutoff, "--older-than")
