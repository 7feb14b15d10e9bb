"""Carries out ``start()`` and ``start_many()``.

It turns the options into column values, and decides what happens when an id or a deduplication
key is already taken.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import orjson
from django.db.models import Model
from django.utils.functional import LazyObject

from ... import arguments, context, serialization
from ...conf import config
from ...db.statements import Database, as_json
from ...engine import definitions, operations
from ...engine.checkpoints import CallCheckpoint
from ...engine.definitions import WorkflowDefinition
from ...engine.durable_call import DurableCall
from ...engine.fingerprints import fingerprint
from ...engine.lock_keys import lock_key
from ...engine.outcomes import Outcome, Outcomes
from ...errors import InvalidArgument, WorkflowExists
from ...status import DEFAULT_QUEUE, EXCLUSIVE_QUEUE
from .. import exclusive
from ..handles import Handle
from ..queues.limits import check_destination
from . import inserts
from .inserts import NewWorkflow, SharedFields
from .local_start import LocalStart
from .spool import Spool

#: If a workflow's arguments hold more instances than this, those inside lists and the like are not
#: its subjects. Each child inherits all of them, so a fan-out would take quadratic time and space.
_MAX_SUBJECTS = 100


@dataclass(frozen=True, kw_only=True)
class Options:
    """The validated arguments of ``using()`` and ``debounce()``. Times are in milliseconds."""

    id: str | None = None
    id_reuse: str = "return"
    queue: str | None = None
    partition: str | None = None
    priority: int | None = None
    dedup_key: str | None = None
    on_duplicate: str = "return"
    #: A time is a pair, with at most one part set: (from now, since the epoch).
    delay: tuple[int | None, int | None] = (None, None)
    #: None if no timeout was given. ``(None, None)`` stands for ``timeout=None``, which frees a
    #: child from its parent's deadline.
    timeout: tuple[int | None, int | None] | None = None
    attributes: str | None = None
    #: None if none was given. The model instances among the arguments are then the subjects.
    subject: tuple[str, ...] | None = None
    #: The key, the period and the longest wait.
    debounce: tuple[str, int, int | None] | None = None
    schedule: str | None = None
    #: The arguments that come before the caller's. For a method, that is its instance.
    bound: tuple[Any, ...] = ()


class Starter:
    """Carries out one call of ``start`` or ``start_many``.

    ``definition`` is None when a workflow is started by name, because its code may be elsewhere.
    """

    def __init__(
        self, call: DurableCall, name: str, definition: WorkflowDefinition | None, options: Options
    ) -> None:
        self.call, self.options = call, options
        self.definition = definition or definitions.workflows.get(name)
        self.name = self.definition.name if self.definition else name

    async def one(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], local: LocalStart | None = None
    ) -> Handle[Any]:
        """Starts one workflow. With ``local``, it may be claimed for this process at once."""
        call, args = self.call, self.options.bound + args
        if call.run is not None:
            call.fingerprints = [self._fingerprint(args, kwargs)]
        elif call.is_async:
            await self._evaluate_lazy([*args, *kwargs.values()])
        # A replay neither checks nor serializes the arguments again.
        rows = [self._new_workflow(0, args, kwargs) for _ in call.unrecorded(self.name)]
        shared = self._shared_fields(args, kwargs)

        def shortcut(db: Database, call_checkpoint: CallCheckpoint) -> Outcome | None:
            self._prepare(db, shared)
            is_created = (
                local
                and self.definition
                and local.insert(db, self.definition, shared, rows[0], call_checkpoint)
            ) or inserts.insert(db, shared, rows, call_checkpoint)
            return Outcome(child=rows[0]["id"]) if is_created else None

        outcomes = await operations.write_outcomes(
            call,
            self.name,
            lambda db: {0: _outcome(self._create(db, shared, rows[0]))},
            single=True,
            repeatable=True,
            # An insert waits for any open transaction that is taking the same id or key. The
            # shortcut runs outside a transaction, where no lock timeout would limit that wait.
            shortcut=None if self.options.id or shared.dedup_key else shortcut,
        )
        return self._handle(outcomes[0])

    async def many(self, batch: Iterable[Any]) -> list[Handle[Any]]:
        """Starts a workflow for each tuple of arguments, all in one transaction."""
        options = self.options
        if options.id or options.dedup_key or options.debounce:
            raise InvalidArgument(
                "start_many() cannot give one id, dedup_key or debounce key to many workflows. "
                "Call start() for each."
            )
        if options.bound:
            batch = (options.bound + as_tuple(args) for args in batch)
        if self.call.run is not None:
            return await self._many_children(list(batch))
        handles: list[Handle[Any]] = []
        rows = (self._new_workflow(0, as_tuple(args), {}) for args in batch)
        with closing(Spool()) as spool:
            for some in inserts.batches(rows):
                handles += [Handle(row["id"]) for row in some]
                spool.add(some)
            shared = self._shared_fields((), {})

            def work(db: Database) -> None:
                self._prepare(db, shared)
                # The ids are random, so one that is taken is from an earlier try of this call.
                for some in spool:
                    inserts.insert(db, shared, some)

            if handles:
                single = len(spool) == 1
                await operations.write(self.call, self.name, work, single=single, repeatable=True)
        return handles

    async def _many_children(self, batch: list[Any]) -> list[Handle[Any]]:
        """Does the work of ``many`` in a body, where each start has a checkpoint."""
        call = self.call
        call.fingerprints = [self._fingerprint(args, {}) for args in batch]
        rows = {
            i: self._new_workflow(i, as_tuple(batch[i]), {}) for i in call.unrecorded(self.name)
        }
        shared = self._shared_fields((), {})

        def work(db: Database) -> Outcomes:
            self._create_children(db, shared, list(rows.values()))
            return {index: Outcome(child=row["id"]) for index, row in rows.items()}

        if not batch:
            return []
        outcomes = await operations.write_outcomes(call, self.name, work)
        return [self._handle(outcomes[index]) for index in sorted(outcomes)]

    def create_for_call(
        self,
        db: Database,
        call_id: str,
        children: Iterable[tuple[str, tuple[Any, ...], dict[str, Any]]],
        reason: str | None = None,
    ) -> int:
        """Creates the children that do a call's work, from their ids and arguments.

        It saves no checkpoint, and returns how many of them did not exist yet.
        """
        shared, bound = self._shared_fields((), {}), self.options.bound
        shared.call_id, shared.reason = call_id, reason
        self._prepare(db, shared)
        rows = (
            self._new_workflow(0, bound + args, kwargs) | {"id": id}
            for id, args, kwargs in children
        )
        return inserts.insert_as_they_come(db, shared, rows)

    async def _evaluate_lazy(self, values: list[Any]) -> None:
        """Evaluates arguments such as ``request.user`` on a thread, where they may query."""
        if lazy := [value for value in values if issubclass(type(value), LazyObject)]:
            await self.call.offload(lambda: [value.__class__ for value in lazy])

    def _fingerprint(self, args: object, kwargs: dict[str, Any]) -> int:
        options = self.options
        return fingerprint(args, kwargs, options.id, options.dedup_key, options.partition)

    def _handle(self, outcome: Outcome) -> Handle[Any]:
        """Turns a start's checkpoint into a handle, or raises the error that it recorded."""
        if outcome.child is None and outcome.error is None:
            run = self.call.body
            raise run.halt(run.divergence(self.call.id, f"the step {self.name}", "a child start"))
        if outcome.child is not None and outcome.output is outcome.error is None:
            return Handle(outcome.child)
        found_existing = self.call.deliver(self.name, outcome)
        assert outcome.child is not None
        return Handle(outcome.child, not found_existing)

    def _new_workflow(
        self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> NewWorkflow:
        if self.definition is not None:
            self.definition.check_arguments(args, kwargs)
        instances: list[Model] = []
        text, format = serialization.dump_arguments(args, kwargs, instances)
        id = self.options.id
        if id is None and (run := self.call.run) is not None:
            id = f"{run.id}-{self.call.id + index}"
            # In a deep tree this id would grow too long, so a random one is used instead. That is
            # safe, because a replay reads the id from the checkpoint.
            id = id if len(id) <= arguments.MAX_NAME_LENGTH - 10 else None
        new: NewWorkflow = {"id": id or arguments.new_id(), "inputs": text, "format": format}
        if self.definition is not None and self.definition.exclusive:
            new["partition"] = lock_key(self.definition, args, kwargs)
        if instances and self.options.subject is None:
            new["subjects"] = self._with_parents_subjects(subjects_among(instances, args, kwargs))
        return new

    def _with_parents_subjects(self, own: set[str]) -> str:
        inherited, caller = self._parents_subjects(), self.call.caller
        is_child = caller is not None and (caller.definition.has_children or caller.acts_for)
        # A chain of jobs, each of which starts the next, would otherwise collect subjects for ever.
        if not is_child and len(inherited) >= _MAX_SUBJECTS:
            inherited = ()
        return as_json(sorted({*inherited, *own}))

    def _parents_subjects(self) -> Sequence[str]:
        parent = self.call.caller
        return orjson.loads(parent.claim.subjects) if parent and parent.claim.subjects else ()

    def _shared_fields(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SharedFields:
        options, definition, parent = self.options, self.definition, self.call.caller
        shared = SharedFields(
            name=self.name,
            queue=options.queue or (definition and definition.queue) or DEFAULT_QUEUE,
            partition=options.partition,
            priority=options.priority,
            dedup_key=options.dedup_key,
            attributes=options.attributes,
            schedule=options.schedule,
            call_token=options.id and os.urandom(8).hex(),
            # A workflow that is not defined here may belong to another project on this database.
            app_name=config().app_name if definition else None,
            parent=parent.id if parent and parent.definition.has_children else None,
        )
        if parent and parent.acts_for:
            shared.parent = parent.acts_for.id
        if definition is not None and definition.exclusive:
            exclusive.refuse_queue(self.name, options.queue, options.partition)
            shared.queue = EXCLUSIVE_QUEUE
        if parent and shared.parent and parent.claim.attributes:
            shared.attributes = _merged(parent.claim.attributes, options.attributes)
        shared.delay_ms, shared.delay_until = options.delay
        own_timeout = definition.timeout if definition else (None, None)
        shared.timeout_ms, shared.deadline = options.timeout or own_timeout
        run = self.call.run
        if run and run.claim.deadline is not None and options.timeout != (None, None):
            shared.deadline = min(run.claim.deadline, shared.deadline or run.claim.deadline)
        if subjects := {*self._parents_subjects(), *(options.subject or ())}:
            shared.subjects = as_json(sorted(subjects))
        if options.debounce is not None:
            key, period, shared.max_wait_ms = options.debounce
            # The starts of a method for one instance must not replace those for another.
            if definition and (options.bound or definition.is_method or definition.exclusive):
                first = definition.first_argument(args, kwargs)
                key = f"{arguments.subject_key(first)}:{key}" if isinstance(first, Model) else key
            shared.dedup_key = _fitting_index(f"debounce:{self.name}:{key}")
            shared.debounced = True
            shared.delay_ms = (
                period if shared.max_wait_ms is None else min(period, shared.max_wait_ms)
            )
        return shared

    def _prepare(self, db: Database, shared: SharedFields) -> None:
        """Checks the queue and captures the caller's context. A replay does neither."""
        if not (self.definition and self.definition.exclusive):
            parent = self.call.caller.claim if self.call.caller and shared.parent else None
            shared.partition = check_destination(db, shared.queue, shared.partition, parent)
        shared.context = context.capture()

    def _create_children(self, db: Database, shared: SharedFields, rows: list[NewWorkflow]) -> None:
        self._prepare(db, shared)
        while rows:
            created = inserts.insert(db, shared, rows)
            # An id that is taken belongs to an earlier run's child, so another is needed.
            rows = [row for row in rows if row["id"] not in created]
            for row in rows:
                row["id"] = _with_random_suffix(row["id"])

    def _create(self, db: Database, shared: SharedFields, new: NewWorkflow) -> Handle[Any]:
        """Creates the workflow, or finds the one that has its id or its key."""
        self._prepare(db, shared)
        options = self.options
        while not inserts.insert(db, shared, [new]):
            existing = inserts.find_existing(db, shared, new["id"])
            if existing is None:
                continue  # It has ended or been deleted since the insert.
            if existing.id != new["id"]:
                if shared.debounced and not inserts.extend_debounce(db, existing.id, shared, new):
                    continue
                what = f"The dedup_key {shared.dedup_key!r} on the queue {shared.queue!r}"
                return self._use_existing(existing, what, options.on_duplicate)
            if options.id is None and self.call.run is not None:
                # The id belongs to a child from before the parent was rewound, continued as new,
                # or deleted and started again.
                new["id"] = _with_random_suffix(new["id"])
            elif options.id is None or existing.call_token == shared.call_token:
                break  # An earlier try of this call created it.
            else:
                return self._use_existing(existing, f"The id {existing.id!r}", options.id_reuse)
        return Handle(new["id"])

    def _use_existing(self, existing: inserts.Existing, what: str, policy: str) -> Handle[Any]:
        """Returns a handle to the existing workflow, or raises ``WorkflowExists``."""
        same = self.definition and definitions.workflows.get(existing.name) is self.definition
        if not same and existing.name != self.name:
            raise WorkflowExists(
                f"{what} belongs to the {existing.name} workflow {existing.id!r}, so {self.name} "
                "cannot use it. Choose another."
            )
        if policy == "reject":
            raise WorkflowExists(
                f"{what} is taken, by the {existing.name} workflow {existing.id!r}. Choose "
                'another, or leave out "reject" to get a handle to that one.'
            )
        return Handle(existing.id, created=False)


def subjects_among(
    instances: list[Model], args: Iterable[Any], kwargs: Mapping[str, Any]
) -> set[str]:
    """Returns the subjects' keys for these arguments, in which ``instances`` have been found."""
    if len(instances) > _MAX_SUBJECTS:
        instances = [value for value in (*args, *kwargs.values()) if isinstance(value, Model)]
    return set(arguments.subject_keys(instances))


def _fitting_index(key: str) -> str:
    """Shortens a key that might not fit in an index entry beside the longest name of a queue."""
    return key if len(key.encode()) <= 1600 else arguments.shortened(key, 400)


def _merged(inherited: str, own: str | None) -> str:
    """Merges two JSON objects of attributes. The child's own values win."""
    return inherited if own is None else as_json(orjson.loads(inherited) | orjson.loads(own))


def _outcome(handle: Handle[Any]) -> Outcome:
    """Returns a start's checkpoint. Its value is True if the workflow already existed."""
    return Outcome(child=handle.id) if handle.created else Outcome.of(True, handle.id)


def _with_random_suffix(id: str) -> str:
    return f"{id}-{os.urandom(4).hex()}"


def as_tuple(args: object) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise InvalidArgument(
            f"start_many() takes a tuple of arguments for each workflow, not "
            f"{arguments.shown(args)}. For one argument, write [(x,) for x in items]."
        )
    return tuple(args)
