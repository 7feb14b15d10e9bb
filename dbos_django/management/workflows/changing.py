"""The subcommands that change workflows. Each applies to all its targets or to none."""

import sys
from abc import abstractmethod
from argparse import ArgumentParser, Namespace
from typing import Any, TypeAlias, cast

from ...db.django_connection import DjangoConnection
from ...errors import InvalidArgument
from ...features.fork import forking, restart_points, rewinding
from ...features.handles import Handle
from ...features.lifecycle import amending, cancelling, deleting, erasure, resuming
from ...features.lifecycle.targets import Target
from ...features.retry import retrying
from ...formatting import counted
from ...models import WorkflowQuerySet, WorkflowStatus
from ...status import ENDED, Status
from . import selecting, times, words
from .base import Answer, Progress, Subcommand
from .display import table

Targets: TypeAlias = list[str] | WorkflowQuerySet

_LISTED = 20


def _listed(lines: list[str]) -> list[str]:
    rest = len(lines) - _LISTED
    return [f"  {line}" for line in lines[:_LISTED]] + [f"  and {rest:,} more"] * (rest > 0)


class _Bulk(Subcommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("ids", nargs="*", metavar="ID")
        parser.add_argument("--yes", action="store_true", help="Do not ask. Needed with filters.")
        parser.add_argument("--dry-run", action="store_true", help="Only list the targets.")
        selecting.add_filters(parser)

    @abstractmethod
    def changes(self, options: Namespace) -> dict[str, Any]:
        """The keywords for ``apply``. A dry run reads them too, and so refuses the same typos."""

    @abstractmethod
    def apply(self, targets: Targets, **changes: Any) -> Answer: ...

    def run(self, options: Namespace, progress: Progress) -> Answer:
        if bool(options.ids) == selecting.has_filters(options):
            raise InvalidArgument(f"Say what to {self.name}: give either ids or filters.")
        targets = words.ids(options.ids) if options.ids else selecting.selected(options)
        changes = self.changes(options)
        if options.dry_run:
            return self.dry_run(_ids(targets), changes)
        if not options.yes:
            self.confirm(targets, changes)
        return self.apply(targets, **changes)

    def dry_run(self, ids: list[str], changes: dict[str, Any]) -> Answer:
        more = ", not counting descendants" * changes.get("children", False)
        title = f"Selected {counted(len(ids), 'workflow')}{more}. Nothing was changed."
        return Answer({"targets": ids}, [title, *_listed(ids)])

    def confirm(self, targets: Targets, changes: dict[str, Any]) -> None:
        """Raises unless the change may be made without ``--yes``."""
        if not isinstance(targets, list):
            raise InvalidArgument(
                f"The filters match {counted(targets.count(), 'workflow')}. Add --yes to "
                f"{self.name} them, or --dry-run to list them."
            )


def _agrees(question: str) -> bool:
    """Asks a person at a terminal. The question goes to stderr, since stdout may be JSON."""
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    sys.stderr.write(question)
    sys.stderr.flush()
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _ids(targets: Targets) -> list[str]:
    if isinstance(targets, list):
        return list(dict.fromkeys(targets))
    return list(targets.order_by("created_at", "position").values_list("pk", flat=True))


class Retry(_Bulk):
    """Runs failed, blocked or crashed workflows on from their failures, under the same ids."""

    name = "retry"

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--new-keys", action="store_true", help="Give the steps new idempotency keys."
        )

    def changes(self, options: Namespace) -> dict[str, Any]:
        return {"new_keys": options.new_keys}

    def dry_run(self, ids: list[str], changes: dict[str, Any]) -> Answer:
        plan = retrying.preview(ids)
        notes = {id: f"failed because of {other}" for id, other in plan.ancestors.items()}
        notes |= {id: f"needed by {other}" for id, other in plan.descendants.items()}
        lines = [f"Would retry {counted(len(plan.ids), 'workflow')}. Nothing was changed."]
        lines += _listed(table((id, notes.get(id)) for id in plan.ids))
        if plan.outsiders:
            lines += ["Waited for, but outside the tree and not retried:"]
            lines += _listed(list(plan.outsiders))
        left = [id for id in ids if id not in plan.traces]
        data = {"targets": ids, "would_retry": plan.ids, "unchanged": left}
        return Answer(data, lines + self._left_alone(left))

    def apply(self, targets: Targets, **changes: Any) -> Answer:
        ids = _ids(targets)
        retried = retrying.retry_and_list(ids, **changes)
        left = sorted(set(ids) - set(retried))
        lines = [f"Retried {counted(len(retried), 'workflow')}.", *_listed(retried)]
        return Answer({"retried": retried, "unchanged": left}, lines + self._left_alone(left))

    def _left_alone(self, ids: list[str]) -> list[str]:
        return ["Live or succeeded, so left alone:", *_listed(ids)] if ids else []


class Cancel(_Bulk):
    """Cancels workflows, and runs their compensations."""

    name = "cancel"

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--children", action="store_true", help="Their descendants too.")
        parser.add_argument(
            "--no-compensate", action="store_true", help="Undo nothing, so that resume can go on."
        )

    def changes(self, options: Namespace) -> dict[str, Any]:
        return {"children": options.children, "compensate": not options.no_compensate}

    def apply(self, targets: Targets, **changes: Any) -> Answer:
        moved = cancelling.cancel_many(targets, **changes)
        lines = [f"Cancelled {counted(len(moved), 'workflow')}.", *_listed(moved)]
        if isinstance(targets, list) and (ended := sorted(set(targets) - set(moved))):
            lines += ["Already ended:", *_listed(ended)]
        return Answer({"cancelled": moved}, lines)


class Delete(_Bulk):
    """Deletes workflows, with all that is recorded for them."""

    name = "delete"

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--children", action="store_true", help="Their descendants too.")

    def changes(self, options: Namespace) -> dict[str, Any]:
        return {"children": options.children}

    def run(self, options: Namespace, progress: Progress) -> Answer:
        answer = super().run(options, progress)
        if options.dry_run and (schedules := selecting.selected(options).schedules_to_erase()):
            names = sorted(schedule.name for schedule in schedules)
            lines = [*answer.lines, f"Also selected {counted(len(names), 'schedule')}."]
            return Answer(
                cast(dict[str, Any], answer.data) | {"schedules": names}, [*lines, *_listed(names)]
            )
        return answer

    def apply(self, targets: Targets, **changes: Any) -> Answer:
        if not isinstance(targets, list) and (schedules := targets.schedules_to_erase()):
            # Descendants have their parents' subjects, so --children would add none.
            count, stopped = erasure.erase(targets, schedules)
            line = f"Deleted {counted(count, 'workflow')} and {counted(stopped, 'schedule')}."
            return Answer({"deleted": count, "deleted_schedules": stopped}, [line])
        count = deleting.delete_many(targets, **changes)
        return Answer({"deleted": count}, [f"Deleted {counted(count, 'workflow')}."])


class _Requeuing(_Bulk):
    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--to-queue", metavar="QUEUE", help="Run on this queue instead.")
        parser.add_argument("--to-partition", metavar="KEY", help="Run in this partition instead.")

    def changes(self, options: Namespace) -> dict[str, Any]:
        queue = None if options.to_queue is None else words.queue(options.to_queue)
        return {"queue": queue, "partition": options.to_partition}


class Resume(_Requeuing):
    """Runs workflows on from their last checkpoints."""

    name = "resume"

    def apply(self, targets: Targets, **changes: Any) -> Answer:
        ids = _ids(targets)
        # Read first: a resumed workflow may have succeeded a moment later.
        done = WorkflowStatus.objects.filter(pk__in=ids, status__in=[Status.SUCCESS, Status.ERROR])
        left = set(done.values_list("pk", flat=True))
        resuming.resume_many(ids, **changes)
        moved = [id for id in ids if id not in left]
        lines = [f"Resumed {counted(len(moved), 'workflow')}.", *_listed(moved)]
        if left:
            lines += ["Succeeded or failed, so left alone. Use retry for one that failed:"]
            lines += _listed(sorted(left))
        failure = "Nothing was resumed." if left and not moved else None
        return Answer({"resumed": moved, "unchanged": sorted(left)}, lines, failure)


class _Rerunning(_Requeuing):
    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        add = parser.add_argument
        add("--from-step", default="1", help="A number, a name, last or last-failure. Default: 1.")
        add("--to-version", metavar="VERSION", help="Run on this APP_VERSION instead.")
        add("--timeout", metavar="WHEN", help="A duration or a date.")
        add("--keep-keys", action="store_true", help="Reuse the steps' idempotency keys.")

    def changes(self, options: Namespace) -> dict[str, Any]:
        timeout = None if options.timeout is None else times.future(options.timeout, "--timeout")
        return super().changes(options) | {
            "from_step": words.from_step(options.from_step),
            "version": options.to_version,
            "timeout": timeout,
            "keep_keys": options.keep_keys,
        }


class Fork(_Rerunning):
    """Starts copies of workflows that reuse their earlier steps."""

    name = "fork"

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--new-id", help="The id of the fork, if there is only one.")

    def changes(self, options: Namespace) -> dict[str, Any]:
        new_ids = None if options.new_id is None else [options.new_id]
        return super().changes(options) | {"new_ids": new_ids}

    def apply(self, targets: Targets, **changes: Any) -> Answer:
        ids = _ids(targets)
        if changes["new_ids"] and len(ids) != 1:
            raise InvalidArgument(f"--new-id names one fork, not {len(ids):,}. Leave it out.")
        handles = forking.fork_many(ids, **changes)
        forks = {source: handle.id for source, handle in zip(ids, handles, strict=True)}
        pairs = table((source, "->", fork) for source, fork in forks.items())
        return Answer(
            {"forks": forks}, [f"Forked {counted(len(ids), 'workflow')}.", *_listed(pairs)]
        )


class Rewind(_Rerunning):
    """Runs ended workflows again from a step, under the same ids."""

    name = "rewind"

    def _warning(self, ids: list[str], changes: dict[str, Any]) -> str:
        rows = WorkflowStatus.objects.filter(pk__in=ids, status__in=ENDED)
        ended = [
            Target(id, name or "", status or "", None, None, undo_id)
            for id, name, status, undo_id in rows.values_list("pk", "name", "status", "undo_id")
        ]
        if len(ended) < len(ids):
            return ""  # The rewind itself refuses these, and says why.
        db = DjangoConnection()
        points = restart_points.cut_points(
            db, ended, restart_points.checked_step(changes["from_step"])
        )
        return rewinding.repeated_work(db, [target.id for target in ended], points)[1]

    def dry_run(self, ids: list[str], changes: dict[str, Any]) -> Answer:
        answer, warning = super().dry_run(ids, changes), self._warning(ids, changes)
        return Answer(answer.data, answer.lines + [warning] * bool(warning))

    def confirm(self, targets: Targets, changes: dict[str, Any]) -> None:
        warning = self._warning(_ids(targets), changes)
        try:
            super().confirm(targets, changes)
        except InvalidArgument as error:
            raise InvalidArgument(f"{error} {warning}".strip()) from None
        if warning and not _agrees(f"{warning}\nRewind anyway? [y/N] "):
            raise InvalidArgument(f"Nothing was changed. {warning} Add --yes to rewind anyway.")

    def apply(self, targets: Targets, **changes: Any) -> Answer:
        ids = [handle.id for handle in rewinding.rewind_many(targets, **changes)]
        return Answer(
            {"rewound": ids}, [f"Rewound {counted(len(ids), 'workflow')}.", *_listed(ids)]
        )


class SetDelay(Subcommand):
    """Changes when a delayed workflow starts."""

    name = "set-delay"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("target", metavar="ID")
        parser.add_argument("when", help="A duration, a date or now.")

    def run(self, options: Namespace, progress: Progress) -> Answer:
        (id,) = words.ids([options.target])
        moved = amending.set_delay(id, times.future(options.when, "when"))
        data, why = {"id": id, "moved": moved}, Handle(id).why()
        return Answer(data, [why]) if moved else Answer(data, [], f"{id} is not DELAYED. {why}")


class SetAttributes(Subcommand):
    """Sets a workflow's attributes, and keeps the others."""

    name = "set-attributes"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("target", metavar="ID")
        parser.add_argument("pairs", nargs="*", metavar="KEY=VALUE")
        parser.add_argument("--replace", action="store_true", help="Drop the others.")

    def run(self, options: Namespace, progress: Progress) -> Answer:
        (id,) = words.ids([options.target])
        if not (options.pairs or options.replace):
            raise InvalidArgument("Give KEY=VALUE pairs, or --replace alone to clear them all.")
        attributes = words.attributes(options.pairs, self.name)
        amending.set_attributes(id, attributes, merge=not options.replace)
        return Answer({"id": id}, [f"Set the attributes of {id}."])
