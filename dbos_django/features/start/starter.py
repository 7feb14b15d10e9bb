"""Starting workflows: what the options mean, and who wins an id or a key."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import orjson

from ... import arguments, context, serialization
from ...conf import config
from ...db.statements import Database, as_json
from ...engine import definitions, operations
from ...engine.checkpoints import CallCheckpoint
from ...engine.definitions import WorkflowDefinition
from ...engine.durable_call import DurableCall
from ...engine.fingerprints import fingerprint
from ...engine.outcomes import Outcome, Outcomes
from ...errors import InvalidArgument, WorkflowExists
from ...status import DEFAULT_QUEUE
from ..handles import Handle
from ..queues.limits import check_destination
from . import inserts
from .inserts import Common, New


@dataclass(frozen=True, kw_only=True)
class Options:
    """What ``using()`` and ``debounce()`` were given, checked and in the store's units."""

    id: str | None = None
    id_reuse: str = "return"
    queue: str | None = None
    partition: str | None = None
    priority: int | None = None
    dedup_key: str | None = None
    on_duplicate: str = "return"
    #: Each is milliseconds from now, or else since the epoch.
    delay: tuple[int | None, int | None] = (None, None)
    #: None was not given. ``(None, None)`` is ``timeout=None``, which detaches a child.
    timeout: tuple[int | None, int | None] | None = None
    attributes: str | None = None
    subject: tuple[str, ...] = ()
    #: The key, the period and the longest wait.
    debounce: tuple[str, int, int | None] | None = None
    schedule: str | None = None


class Starter:
    """One call of ``start`` or ``start_many``."""

    def __init__(
        self, call: DurableCall, name: str, definition: WorkflowDefinition | None, options: Options
    ) -> None:
        self.call, self.options = call, options
        self.definition = definition or definitions.workflows.get(name)
        self.name = self.definition.name if self.definition else name

    async def one(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Handle[Any]:
        call = self.call
        if call.run is not None:
            call.fingerprints = [self._fingerprint(args, kwargs)]
        # A replay neither checks nor serializes the arguments again.
        rows = [self._new(0, args, kwargs) for _ in call.unrecorded(self.name)]
        common = self._common()

        def shortcut(db: Database, call_checkpoint: CallCheckpoint) -> Outcome | None:
            self._prepare(db, common)
            return (
                Outcome(child=rows[0]["id"])
                if inserts.insert(db, common, rows, call_checkpoint)
                else None
            )

        outcomes = await operations.write_outcomes(
            call,
            self.name,
            lambda db: {0: _outcome(self._create(db, common, rows[0]))},
            single=True,
            repeatable=True,
            # An insert waits for whoever is taking the same key. Only a transaction bounds that.
            shortcut=None if self.options.id or common.dedup_key else shortcut,
        )
        return self._handle(outcomes[0])

    async def many(self, batch: list[Any]) -> list[Handle[Any]]:
        call, options = self.call, self.options
        if options.id or options.dedup_key or options.debounce:
            raise InvalidArgument(
                "start_many() cannot give one id, dedup_key or debounce key to many workflows. "
                "Call start() for each."
            )
        if call.run is not None:
            call.fingerprints = [self._fingerprint(args, {}) for args in batch]
        rows = {i: self._new(i, _as_tuple(batch[i]), {}) for i in call.unrecorded(self.name)}
        common = self._common()

        def work(db: Database) -> Outcomes:
            self._create_all(db, common, rows.values())
            return {index: Outcome(child=row["id"]) for index, row in rows.items()}

        if not batch:
            return []
        outcomes = await operations.write_outcomes(call, self.name, work, repeatable=True)
        return [self._handle(outcomes[index]) for index in sorted(outcomes)]

    def _fingerprint(self, args: object, kwargs: dict[str, Any]) -> int:
        options = self.options
        return fingerprint(args, kwargs, options.id, options.dedup_key, options.partition)

    def _handle(self, outcome: Outcome) -> Handle[Any]:
        if outcome.child is None and outcome.error is None:
            run = self.call.body
            raise run.halt(run.divergence(self.call.id, f"the step {self.name}", "a child start"))
        if outcome.child is not None and outcome.output is outcome.error is None:
            return Handle(outcome.child)
        found_existing = self.call.deliver(self.name, outcome)
        assert outcome.child is not None
        return Handle(outcome.child, not found_existing)

    def _new(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> New:
        if self.definition is not None:
            self.definition.check_arguments(args, kwargs)
        text, format = serialization.dump_arguments(args, kwargs)
        id = self.options.id
        if id is None and (run := self.call.run) is not None:
            id = f"{run.id}-{self.call.id + index}"
            # Deep trees would outgrow the limit. Replay reads the id from the checkpoint anyway.
            id = id if len(id) <= arguments.MAX_NAME_LENGTH - 10 else None
        return {"id": id or arguments.new_id(), "inputs": text, "format": format}

    def _common(self) -> Common:
        options, definition, parent = self.options, self.definition, self.call.caller
        common = Common(
            name=self.name,
            queue=options.queue or (definition and definition.queue) or DEFAULT_QUEUE,
            partition=options.partition,
            priority=options.priority,
            dedup_key=options.dedup_key,
            attributes=options.attributes,
            schedule=options.schedule,
            creator=options.id and os.urandom(8).hex(),
            # A workflow whose code is elsewhere may be another project's to claim.
            app_name=config().app_name if definition else None,
            parent=parent.id if parent and parent.definition.has_children else None,
        )
        common.delay_ms, common.delay_until = options.delay
        own_timeout = definition.timeout if definition else (None, None)
        common.timeout_ms, common.deadline = options.timeout or own_timeout
        run = self.call.run
        if run and run.claim.deadline is not None and options.timeout != (None, None):
            common.deadline = min(run.claim.deadline, common.deadline or run.claim.deadline)
        inherited = orjson.loads(parent.claim.subjects) if parent and parent.claim.subjects else ()
        if subjects := {*inherited, *options.subject}:
            common.subjects = as_json(sorted(subjects))
        if options.debounce is not None:
            key, period, common.max_wait_ms = options.debounce
            common.dedup_key, common.debounced = f"debounce:{self.name}:{key}", True
            common.delay_ms = (
                period if common.max_wait_ms is None else min(period, common.max_wait_ms)
            )
        return common

    def _prepare(self, db: Database, common: Common) -> None:
        check_destination(db, common.queue, common.partition)
        common.context = context.capture()

    def _create_all(self, db: Database, common: Common, rows: Iterable[New]) -> None:
        self._prepare(db, common)
        left = list(rows)
        while left:
            created = inserts.insert(db, common, left)
            # A random id that is taken is this call's own, from a commit whose answer was lost.
            left = [row for row in left if row["id"] not in created] if self.call.run else []
            for row in left:
                row["id"] = _suffixed(row["id"])

    def _create(self, db: Database, common: Common, new: New) -> Handle[Any]:
        self._prepare(db, common)
        options = self.options
        while not inserts.insert(db, common, [new]):
            holder = inserts.holder(db, common, new["id"])
            if holder is None:
                continue  # It has ended or gone since the insert.
            if holder.id != new["id"]:
                if common.debounced and not inserts.bounce(db, holder.id, common, new):
                    continue
                what = f"The dedup_key {common.dedup_key!r} on the queue {common.queue!r}"
                return self._existing(holder, what, options.on_duplicate)
            if options.id is None and self.call.run is not None:
                # An earlier run's child: before a rewind, a continue_as_new or a reused id.
                new["id"] = _suffixed(new["id"])
            elif options.id is None or holder.creator == common.creator:
                break
            else:
                return self._existing(holder, f"The id {holder.id!r}", options.id_reuse)
        return Handle(new["id"])

    def _existing(self, holder: inserts.Holder, what: str, policy: str) -> Handle[Any]:
        same = self.definition and definitions.workflows.get(holder.name) is self.definition
        if not same and holder.name != self.name:
            raise WorkflowExists(
                f"{what} belongs to the {holder.name} workflow {holder.id!r}, so {self.name} "
                "cannot use it. Choose another."
            )
        if policy == "reject":
            raise WorkflowExists(
                f"{what} is taken, by the {holder.name} workflow {holder.id!r}. Choose another, "
                'or leave out "reject" to get a handle to that one.'
            )
        return Handle(holder.id, created=False)


def _outcome(handle: Handle[Any]) -> Outcome:
    return Outcome(child=handle.id) if handle.created else Outcome.of(True, handle.id)


def _suffixed(id: str) -> str:
    return f"{id}-{os.urandom(4).hex()}"


def _as_tuple(args: object) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise InvalidArgument(
            f"start_many() takes a tuple of arguments for each workflow, not "
            f"{arguments.shown(args)}. For one argument, write [(x,) for x in items]."
        )
    return tuple(args)
