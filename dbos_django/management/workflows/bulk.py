"""Defines the base classes of subcommands that change many workflows, chosen by ids or filters.

Such a subcommand changes either all of its targets or none of them.
"""

from abc import abstractmethod
from argparse import ArgumentParser, Namespace
from typing import Any, TypeAlias

from ...errors import InvalidArgument
from ...formatting import counted
from ...models import WorkflowQuerySet
from . import filters, parse
from .base import Output, Progress, Subcommand

Targets: TypeAlias = list[str] | WorkflowQuerySet

_LINES_SHOWN = 20


def first_few(lines: list[str]) -> list[str]:
    """Indents the first lines of a list, and says how many more there are."""
    rest = len(lines) - _LINES_SHOWN
    return [f"  {line}" for line in lines[:_LINES_SHOWN]] + [f"  and {rest:,} more"] * (rest > 0)


def ids_of(targets: Targets) -> list[str]:
    if isinstance(targets, list):
        return list(dict.fromkeys(targets))
    return list(targets.order_by("created_at", "position").values_list("pk", flat=True))


class BulkSubcommand(Subcommand):
    """A subcommand that selects targets, handles ``--dry-run`` and ``--yes``, and applies."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("ids", nargs="*", metavar="ID")
        parser.add_argument("--yes", action="store_true", help="Do not ask. Needed with filters.")
        parser.add_argument("--dry-run", action="store_true", help="Only list the targets.")
        filters.add_filters(parser)

    @abstractmethod
    def changes(self, options: Namespace) -> dict[str, Any]:
        """Parses the options into keywords for ``apply``.

        A dry run calls it too, to catch typos.
        """

    @abstractmethod
    def apply(self, targets: Targets, **changes: Any) -> Output: ...

    def run(self, options: Namespace, progress: Progress) -> Output:
        if bool(options.ids) == filters.has_filters(options):
            raise InvalidArgument(f"Say what to {self.name}: give either ids or filters.")
        targets = parse.ids(options.ids) if options.ids else filters.selected(options)
        changes = self.changes(options)
        if options.dry_run:
            return self.dry_run(ids_of(targets), changes)
        if not options.yes:
            self.confirm(targets, changes)
        return self.apply(targets, **changes)

    def dry_run(self, ids: list[str], changes: dict[str, Any]) -> Output:
        more = ", not counting descendants" * changes.get("children", False)
        title = f"Selected {counted(len(ids), 'workflow')}{more}. Nothing was changed."
        return Output({"targets": ids}, [title, *first_few(ids)])

    def confirm(self, targets: Targets, changes: dict[str, Any]) -> None:
        """Raises unless the change may be made without ``--yes``."""
        if not isinstance(targets, list):
            raise InvalidArgument(
                f"The filters match {counted(targets.count(), 'workflow')}. Add --yes to "
                f"{self.name} them, or --dry-run to list them."
            )


class RequeuingSubcommand(BulkSubcommand):
    """This subcommand enqueues its targets again, optionally on another queue or partition."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--to-queue", metavar="QUEUE", help="Run on this queue instead.")
        parser.add_argument("--to-partition", metavar="KEY", help="Run in this partition instead.")

    def changes(self, options: Namespace) -> dict[str, Any]:
        queue = None if options.to_queue is None else parse.queue(options.to_queue)
        return {"queue": queue, "partition": options.to_partition}
