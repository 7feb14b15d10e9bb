"""Finds and locks the *targets* of a management call: the workflows that it acts on.

Cancel, resume, delete, fork, rewind and retry all begin here. Each locks its targets' rows before
it decides what to do, so a worker or another call cannot change them in between.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from django.db.models import QuerySet

from ... import arguments, errors
from ...arguments import Id
from ...db.functions import FunctionCall
from ...db.planner import FEW
from ...db.statements import Database, Statement, among
from ...engine import operations
from ...engine.durable_call import DurableCall
from ...engine.outcomes import Outcome, Outcomes
from ...errors import InvalidArgument, SelfTarget, UsageError
from ...inspection import rows
from ...status import LIVE as LIVE_WORDS
from ...status import UNDO_WORKFLOW, UNLOCK_WORKFLOW, Reason, Status
from ..handles import Handle
from ..queues.limits import check_destination

T = TypeVar("T")

#: What the ``_many`` calls accept.
Ids: TypeAlias = Iterable[Id] | QuerySet[Any]


class Target(NamedTuple):
    """A workflow's row, as it was when the call locked it."""

    id: str
    name: str
    status: str
    queue: str | None
    partition: str | None
    #: The workflow that runs its compensations, if they have been started.
    undo_id: str | None

    @property
    def live(self) -> bool:
        return self.status in LIVE_WORDS


#: ``Target``'s fields: as columns of the table, and as the result of a database function.
TARGET_COLUMNS = "workflow_uuid, name, status, queue_name, queue_partition_key, undo_id"
TARGET_VARIABLES = (
    "target_id, target_name, target_status, target_queue, target_partition, target_undo_id"
)
TARGET_RESULT = ", ".join(f"{variable} text" for variable in TARGET_VARIABLES.split(", "))

#: An SQL condition that leaves out an undo workflow which is waiting for a cancelled step to
#: return. A bulk call may include one, and must not make it run before that step has ended.
MAY_MOVE = f"reason IS DISTINCT FROM '{Reason.AWAITING_STEP}'"


def _lock_statement(mode: str) -> Statement:
    # Rows are always locked in id order, so that two bulk calls do not deadlock.
    return Statement(
        f"lock_for_{mode.lower().replace(' ', '_')}",
        f"""
        SELECT {TARGET_COLUMNS} FROM dbos_workflow_status WHERE workflow_uuid = {among("ids")}
        ORDER BY workflow_uuid FOR {mode}
        """,
    )


#: The lock for changing a row. Messages can still be sent to the workflow.
FOR_CHANGE = _lock_statement("NO KEY UPDATE")
#: The lock for deleting or copying a workflow. It also waits for messages that are being sent.
EXCLUSIVE = _lock_statement("UPDATE")
#: Like ``EXCLUSIVE``, but it skips rows that are locked instead of waiting for them.
IF_FREE = _lock_statement("UPDATE SKIP LOCKED")
#: A preview reads the same rows without a lock.
_UNLOCKED = Statement(
    "read_targets",
    f"SELECT {TARGET_COLUMNS} FROM dbos_workflow_status WHERE workflow_uuid = {among('ids')}",
)


def lock(db: Database, ids: list[str], mode: Statement = FOR_CHANGE) -> list[Target]:
    """Locks those of the workflows that exist, and returns them in id order."""
    return [Target(*row) for row in db.run(mode, ids=ids)]


class Child(NamedTuple):
    """A child workflow that was found while walking down a tree."""

    id: str
    name: str
    parent: str


#: A function that is given one level's children and returns those to include.
ChildFilter: TypeAlias = Callable[[list[Child]], list[Child]]

_CHILDREN = Statement(
    "children",
    f"""
    SELECT workflow_uuid, name, parent_workflow_id FROM dbos_workflow_status
    WHERE parent_workflow_id = {among("ids")}
    """,
)


def has_children(parameter: str) -> str:
    """Returns SQL that says whether any workflow in a list parameter has a child."""
    parents = among(parameter)
    return f"EXISTS (SELECT FROM dbos_workflow_status WHERE parent_workflow_id = {parents})"


def read_children(db: Database, ids: list[str]) -> list[Child]:
    return [Child(*row) for row in db.run(_CHILDREN, ids=ids)]


class Targets:
    """The ids or the queryset that one call was given. ``verb`` names the call in errors."""

    def __init__(self, call: DurableCall, verb: str, ids: Ids) -> None:
        self._call, self._caller, self._verb = call, call.caller, verb
        self._given: list[str] | QuerySet[Any]
        if not isinstance(ids, QuerySet):
            self._given = id_list(ids, f"{verb}_many() takes a list of ids or a queryset")
        elif tuple(ids.query.values_select) in ((), ("pk",), ("workflow_uuid",)):
            self._given = ids
        else:
            raise InvalidArgument(
                f"{verb}_many() acts on a queryset's own rows, and this one selects "
                f"{', '.join(ids.query.values_select)}. To use those as ids, pass list(queryset)."
            )

    def ids(self) -> list[str]:
        """Returns the distinct ids.

        A queryset is evaluated here, inside the call's transaction, so a replay never runs it.
        """
        given = self._given
        return list(dict.fromkeys(rows.ids_of(given) if isinstance(given, QuerySet) else given))

    async def try_in_one_round_trip(
        self, work: Callable[[Database, list[str]], T], *, repeatable: bool = False
    ) -> T | None:
        """Handles the common case: a few ids, given by code outside any workflow.

        ``work`` calls one database function, and returns None if that changed nothing. After None,
        the caller takes the general path, in a transaction, which also reports any error.
        """
        given = self._given
        if self._caller is not None or isinstance(given, QuerySet) or len(given) > FEW:
            return None
        function_call = FunctionCall(lambda db: work(db, self.ids()), repeatable=repeatable)
        return await self._call.offload(function_call.commit)

    def lock_all(self, db: Database, ids: list[str], mode: Statement = FOR_CHANGE) -> list[Target]:
        """Locks the workflows and returns them in the order given. Raises if one is missing."""
        if self._verb != "fork":  # A workflow may fork itself, because that does not change it.
            self.refuse_caller({id: id for id in ids})
        found = {target.id: target for target in lock(db, ids, mode)}
        for id in ids:
            if id not in found:
                raise errors.not_found(id)
        return [found[id] for id in ids]

    def lock_to_cancel(
        self, db: Database, roots: Mapping[str, str], *, children: bool
    ) -> list[Target]:
        if children:
            self._check_isolation(db)
        return self._lock_trees(db, roots, FOR_CHANGE, _without_undo if children else None)

    def lock_to_delete(self, db: Database, ids: list[str], *, children: bool) -> list[Target]:
        include: ChildFilter | None = None
        if children:
            self._check_isolation(db)
            include = list
        elif isinstance(self._given, QuerySet) and not self._given.query.is_sliced:
            include = self._in_queryset
        return self._lock_trees(db, {id: id for id in ids}, EXCLUSIVE, include)

    def refuse_caller(self, reached: Mapping[str, str]) -> None:
        """Raises if the calling workflow would act on itself.

        ``reached`` maps each id to the target that the caller named: itself or an ancestor.
        """
        if self._caller is None or (target := reached.get(id := self._caller.id)) is None:
            return
        what = "which is itself" if target == id else "whose tree holds it"
        raise SelfTarget(
            f"The workflow {id!r} cannot {self._verb} {target!r}, {what}. Return or raise "
            "instead, or have a workflow outside the tree make the call."
        )

    def _lock_trees(
        self, db: Database, roots: Mapping[str, str], mode: Statement, include: ChildFilter | None
    ) -> list[Target]:
        return _walk_trees(db, roots, mode, include, self.refuse_caller)

    def _in_queryset(self, children: list[Child]) -> list[Child]:
        """Keeps the children that have come to match the queryset since it was evaluated.

        A running workflow can start more children about the same subject, and deleting that
        subject's workflows must not miss them.
        """
        members = set(self.ids()) if children else set()
        return [child for child in children if child.id in members]

    def _check_isolation(self, db: Database) -> None:
        if not sees_new_rows(db):
            raise UsageError(
                f"A {self._verb} with children would miss new ones inside a REPEATABLE READ or "
                "SERIALIZABLE transaction. Make the call outside it."
            )


def _walk_trees(
    db: Database,
    roots: Mapping[str, str],
    mode: Statement,
    include: ChildFilter | None,
    check_level: Callable[[Mapping[str, str]], None],
) -> list[Target]:
    """Locks the roots and then their descendants, one level at a time.

    ``roots`` is a mapping like ``refuse_caller``'s. No child can be missed: starting a child locks
    its parent's row, so once a level is locked, the next statement sees all of its children. A
    start that comes later fails the parent's ownership check.
    """
    seen, level, locked = set(roots), roots, []
    while level:
        check_level(level)
        found = lock(db, list(level), mode)
        locked += found
        if include is None:
            break
        children = read_children(db, [target.id for target in found])
        new = include([child for child in children if child.id not in seen])
        level = {child.id: level[child.parent] for child in new}
        seen.update(level)
    return locked


def read_trees(db: Database, ids: list[str], *, to_cancel: bool) -> list[Target]:
    """Returns what a cancel or a delete with ``children`` would lock, and locks nothing."""
    include: ChildFilter = _without_undo if to_cancel else list
    return _walk_trees(db, {id: id for id in ids}, _UNLOCKED, include, lambda level: None)


def _without_undo(children: list[Child]) -> list[Child]:
    """Leaves out undo workflows, because cancelling one would leave things half undone."""
    return [child for child in children if child.name not in (UNDO_WORKFLOW, UNLOCK_WORKFLOW)]


def id_list(ids: object, expected: str) -> list[str]:
    """Validates a list of workflow ids. ``expected`` begins the error message."""
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise InvalidArgument(f"{expected}, not {arguments.shown(ids)}.")
    return [arguments.workflow_id(id) for id in ids]


_ISOLATION = Statement("isolation", "SELECT current_setting('transaction_isolation')")


def sees_new_rows(db: Database) -> bool:
    """Whether each statement of this transaction sees what others committed before it began."""
    return db.run(_ISOLATION)[0][0] in ("read committed", "read uncommitted")


def check_new_queue(
    db: Database, targets: list[Target], queue: str | None, partition: str | None
) -> None:
    """Raises if the targets cannot move to this queue. None leaves each on its own."""
    if queue is not None:
        # It matters only whether a target has a partition key, so at most two checks are needed.
        for key in {partition or (target.partition and "any") for target in targets}:
            check_destination(db, queue, key)


def notify_after_commit(db: Database, changed: list[Target]) -> None:
    """Arranges to tell waiters and workers that these workflows have changed."""
    db.effects.changed += [target.id for target in changed if target.live]
    db.effects.new_work = True
    db.effects.aborted |= any(target.status == Status.PENDING for target in changed)


async def write_returning_handles(
    call: DurableCall, name: str, work: Callable[[Database], list[str]], *, repeatable: bool = False
) -> list[Handle[Any]]:
    """Like ``operations.write``, for work that returns workflow ids.

    If there is just one id, the checkpoint names it as its child. Retention then keeps that
    workflow for as long as the caller may still use the handle.
    """

    def recording(db: Database) -> Outcomes:
        ids = work(db)
        return {0: Outcome.of(ids, ids[0] if len(ids) == 1 else None)}

    if call.run is None:  # Nothing is stored, so no limit on a stored value's size applies.
        ids = await operations.write(call, name, work, repeatable=repeatable)
    else:
        ids = call.deliver(name, (await operations.write_outcomes(call, name, recording))[0])
    return [Handle(id) for id in ids]
