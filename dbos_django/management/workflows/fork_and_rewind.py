"""Defines the ``fork`` and ``rewind`` subcommands."""

import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from ...errors import InvalidArgument
from ...features.fork import forking, previews, rewinding
from ...formatting import counted
from ...models import WorkflowStatus
from ...status import ENDED
from . import parse, parse_time
from .base import Output
from .bulk import RequeuingSubcommand, Targets, first_few, ids_of
from .terminal import table


class _RestartSubcommand(RequeuingSubcommand):
    """This base class holds the options that ``fork`` and ``rewind`` share."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        add = parser.add_argument
        add("--from-step", default="1", help="A number, a name, last or last-failure. Default: 1.")
        add("--to-version", metavar="VERSION", help="Run on this APP_VERSION instead.")
        add("--timeout", metavar="WHEN", help="A duration or a date.")
        add("--keep-keys", action="store_true", help="Reuse the steps' idempotency keys.")

    def changes(self, options: Namespace) -> dict[str, Any]:
        timeout = (
            None if options.timeout is None else parse_time.future(options.timeout, "--timeout")
        )
        return super().changes(options) | {
            "from_step": parse.from_step(options.from_step),
            "version": options.to_version,
            "timeout": timeout,
            "keep_keys": options.keep_keys,
        }


class Fork(_RestartSubcommand):
    """Starts copies of workflows that reuse their earlier steps."""

    name = "fork"

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--new-id", help="The id of the fork, if there is only one.")

    def changes(self, options: Namespace) -> dict[str, Any]:
        new_ids = None if options.new_id is None else [options.new_id]
        return super().changes(options) | {"new_ids": new_ids}

    def apply(self, targets: Targets, **changes: Any) -> Output:
        ids = ids_of(targets)
        if changes["new_ids"] and len(ids) != 1:
            raise InvalidArgument(f"--new-id names one fork, not {len(ids):,}. Leave it out.")
        handles = forking.fork_many(ids, **changes)
        forks = {source: handle.id for source, handle in zip(ids, handles, strict=True)}
        pairs = table((source, "->", fork) for source, fork in forks.items())
        return Output(
            {"forks": forks}, [f"Forked {counted(len(ids), 'workflow')}.", *first_few(pairs)]
        )


class Rewind(_RestartSubcommand):
    """Runs ended workflows again from a step, under the same ids."""

    name = "rewind"

    def _warning(self, ids: list[str], changes: dict[str, Any]) -> str:
        """Describes the finished work that the rewind would repeat.

        It is empty if there is none.
        """
        ended = list(
            WorkflowStatus.objects.filter(pk__in=ids, status__in=ENDED).only(
                "name", "status", "undo_id"
            )
        )
        if len(ended) < len(ids):
            return ""  # The rewind itself refuses these, and says why.
        points = previews.resolve_points(ended, changes["from_step"])
        return previews.repeated_work([row.pk for row in ended], points).warning

    def dry_run(self, ids: list[str], changes: dict[str, Any]) -> Output:
        output, warning = super().dry_run(ids, changes), self._warning(ids, changes)
        return Output(output.data, output.lines + [warning] * bool(warning))

    def confirm(self, targets: Targets, changes: dict[str, Any]) -> None:
        warning = self._warning(ids_of(targets), changes)
        try:
            super().confirm(targets, changes)
        except InvalidArgument as error:
            raise InvalidArgument(f"{error} {warning}".strip()) from None
        if warning and not _user_confirms(f"{warning}\nRewind anyway? [y/N] "):
            raise InvalidArgument(f"Nothing was changed. {warning} Add --yes to rewind anyway.")

    def apply(self, targets: Targets, **changes: Any) -> Output:
        ids = [handle.id for handle in rewinding.rewind_many(targets, **changes)]
        return Output(
            {"rewound": ids}, [f"Rewound {counted(len(ids), 'workflow')}.", *first_few(ids)]
        )


def _user_confirms(question: str) -> bool:
    """Asks a yes/no question if stdin is a terminal. It uses stderr, since stdout may be JSON."""
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    sys.stderr.write(question)
    sys.stderr.flush()
    return sys.stdin.readline().strip().lower() in ("y", "yes")
