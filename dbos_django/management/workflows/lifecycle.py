"""Defines ``retry``, ``cancel``, ``delete``, ``resume``, ``set-delay`` and ``set-attributes``."""

from argparse import ArgumentParser, Namespace
from typing import Any, cast

from ...errors import InvalidArgument
from ...features.handles import Handle
from ...features.lifecycle import amending, cancelling, deleting, erasure, resuming
from ...features.retry import retrying
from ...formatting import counted
from ...models import WorkflowStatus
from ...status import Status
from . import filters, parse, parse_time
from .base import Output, Progress, Subcommand
from .bulk import BulkSubcommand, RequeuingSubcommand, Targets, first_few, ids_of
from .terminal import table


class Retry(BulkSubcommand):
    """Continues failed, blocked or crashed workflows from their failures, under the same ids."""

    name = "retry"

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--new-keys", action="store_true", help="Give the steps new idempotency keys."
        )

    def changes(self, options: Namespace) -> dict[str, Any]:
        return {"new_keys": options.new_keys}

    def dry_run(self, ids: list[str], changes: dict[str, Any]) -> Output:
        plan = retrying.preview(ids)
        notes = {id: f"failed because of {other}" for id, other in plan.ancestors.items()}
        notes |= {id: f"needed by {other}" for id, other in plan.descendants.items()}
        lines = [f"Would retry {counted(len(plan.ids), 'workflow')}. Nothing was changed."]
        lines += first_few(table((id, notes.get(id)) for id in plan.ids))
        if plan.outsiders:
            lines += ["Waited for, but outside the tree and not retried:"]
            lines += first_few(list(plan.outsiders))
        left = [id for id in ids if id not in plan.traces]
        data = {"targets": ids, "would_retry": plan.ids, "unchanged": left}
        return Output(data, lines + self._left_alone(left))

    def apply(self, targets: Targets, **changes: Any) -> Output:
        ids = ids_of(targets)
        retried = retrying.retry_and_list(ids, **changes)
        left = sorted(set(ids) - set(retried))
        lines = [f"Retried {counted(len(retried), 'workflow')}.", *first_few(retried)]
        return Output({"retried": retried, "unchanged": left}, lines + self._left_alone(left))

    def _left_alone(self, ids: list[str]) -> list[str]:
        return ["Live or succeeded, so left alone:", *first_few(ids)] if ids else []


class Cancel(BulkSubcommand):
    """Cancels workflows, and runs their compensations."""

    name = "cancel"

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--children", action="store_true", help="Include their descendants.")
        parser.add_argument(
            "--no-compensate", action="store_true", help="Run no compensations, so it can resume."
        )

    def changes(self, options: Namespace) -> dict[str, Any]:
        return {"children": options.children, "compensate": not options.no_compensate}

    def apply(self, targets: Targets, **changes: Any) -> Output:
        moved = cancelling.cancel_many(targets, **changes)
        lines = [f"Cancelled {counted(len(moved), 'workflow')}.", *first_few(moved)]
        if isinstance(targets, list) and (ended := sorted(set(targets) - set(moved))):
            lines += ["Already ended:", *first_few(ended)]
        return Output({"cancelled": moved}, lines)


class Delete(BulkSubcommand):
    """Deletes workflows, with all that is recorded for them."""

    name = "delete"

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--children", action="store_true", help="Include their descendants.")

    def changes(self, options: Namespace) -> dict[str, Any]:
        return {"children": options.children}

    def run(self, options: Namespace, progress: Progress) -> Output:
        output = super().run(options, progress)
        if options.dry_run and (schedules := filters.selected(options).schedules_to_erase()):
            names = sorted(schedule.name for schedule in schedules)
            lines = [*output.lines, f"Also selected {counted(len(names), 'schedule')}."]
            return Output(
                cast(dict[str, Any], output.data) | {"schedules": names},
                [*lines, *first_few(names)],
            )
        return output

    def apply(self, targets: Targets, **changes: Any) -> Output:
        if not isinstance(targets, list) and (schedules := targets.schedules_to_erase()):
            # Descendants have their parents' subjects, so --children would add none.
            count, stopped = erasure.erase(targets, schedules)
            line = f"Deleted {counted(count, 'workflow')} and {counted(stopped, 'schedule')}."
            return Output({"deleted": count, "deleted_schedules": stopped}, [line])
        count = deleting.delete_many(targets, **changes)
        return Output({"deleted": count}, [f"Deleted {counted(count, 'workflow')}."])


class Resume(RequeuingSubcommand):
    """Continues workflows from their last checkpoints."""

    name = "resume"

    def apply(self, targets: Targets, **changes: Any) -> Output:
        ids = ids_of(targets)
        # Read first: a resumed workflow may have succeeded a moment later.
        done = WorkflowStatus.objects.filter(pk__in=ids, status__in=[Status.SUCCESS, Status.ERROR])
        left = set(done.values_list("pk", flat=True))
        resuming.resume_many(ids, **changes)
        moved = [id for id in ids if id not in left]
        lines = [f"Resumed {counted(len(moved), 'workflow')}.", *first_few(moved)]
        if left:
            lines += ["Succeeded or failed, so left alone. Use retry for one that failed:"]
            lines += first_few(sorted(left))
        failure = "Nothing was resumed." if left and not moved else None
        return Output({"resumed": moved, "unchanged": sorted(left)}, lines, failure)


class SetDelay(Subcommand):
    """Changes when a delayed workflow starts."""

    name = "set-delay"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("target", metavar="ID")
        parser.add_argument("when", help="A duration, a date or now.")

    def run(self, options: Namespace, progress: Progress) -> Output:
        (id,) = parse.ids([options.target])
        moved = amending.set_delay(id, parse_time.future(options.when, "when"))
        data, why = {"id": id, "moved": moved}, Handle(id).why()
        return Output(data, [why]) if moved else Output(data, [], f"{id} is not DELAYED. {why}")


class SetAttributes(Subcommand):
    """Sets a workflow's attributes, and keeps the others."""

    name = "set-attributes"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("target", metavar="ID")
        parser.add_argument("pairs", nargs="*", metavar="KEY=VALUE")
        parser.add_argument("--replace", action="store_true", help="Remove all other attributes.")

    def run(self, options: Namespace, progress: Progress) -> Output:
        (id,) = parse.ids([options.target])
        if not (options.pairs or options.replace):
            raise InvalidArgument("Give KEY=VALUE pairs, or --replace alone to clear them all.")
        attributes = parse.attributes(options.pairs, self.name)
        amending.set_attributes(id, attributes, merge=not options.replace)
        return Output({"id": id}, [f"Set the attributes of {id}."])
