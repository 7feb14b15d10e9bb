"""Cancelling, resuming, deleting and amending workflows from outside their executions.

``interop`` builds an SQL function from each statement here that has a public name, and ``migrate``
keeps those up to date. Its triggers call them by the statements' names and parameters.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from django.db.models import QuerySet

from ... import arguments, errors
from ...arguments import Id
from ...db.statements import Database, Statement, among
from ...engine import operations
from ...engine.durable_call import DurableCall
from ...engine.outcomes import Outcome, Outcomes
from ...errors import InvalidArgument, SelfTarget, UsageError
from ...inspection import rows
from ...status import LIVE as LIVE_WORDS
from ...status import UNDO_WORKFLOW, Reason, Status
from ..handles import Handle
from ..queues.limits import check_destination


class Target(NamedTuple):
    id: str
    name: str
    status: str
    queue: str | None
    partition: str | None
    undo_id: str | None
    #: It held a deduplication key when it last ended.
    had_key: bool = False

    @property
    def live(self) -> bool:
        return self.status in LIVE_WORDS


TARGET_COLUMNS = """
    workflow_uuid, name, status, queue_name, queue_partition_key, undo_id,
    former_deduplication_id IS NOT NULL
"""

#: The mode for deleting without waiting: rows that anybody holds are left out.
IF_FREE = "update skip locked"

# Always in id order, so that two bulk calls do not deadlock.
_LOCKS = {
    mode: Statement(
        f"lock_for_{mode.replace(' ', '_')}",
        f"""
        SELECT {TARGET_COLUMNS} FROM dbos_workflow_status WHERE workflow_uuid = {among("ids")}
        ORDER BY workflow_uuid FOR {mode}
        """,
    )
    for mode in ("no key update", "update", IF_FREE)
}


def lock(db: Database, ids: list[str], mode: str = "no key update") -> list[Target]:
    return [Target(*row) for row in db.run(_LOCKS[mode], ids=ids)]


class Child(NamedTuple):
    id: str
    name: str
    parent: str


_CHILDREN = Statement(
    "children",
    f"""
    SELECT workflow_uuid, name, parent_workflow_id FROM dbos_workflow_status
    WHERE parent_workflow_id = {among("ids")}
    """,
)


def read_children(db: Database, ids: list[str]) -> list[Child]:
    return [Child(*row) for row in db.run(_CHILDREN, ids=ids)]


_ISOLATION = Statement("isolation", "SELECT current_setting('transaction_isolation')")


def sees_new_rows(db: Database) -> bool:
    """Whether each statement of this transaction gets a snapshot of its own."""
    return db.run(_ISOLATION)[0][0] in ("read committed", "read uncommitted")


def announce(db: Database, targets: list[Target]) -> list[str]:
    """Returns the targets that were running."""
    running = [target.id for target in targets if target.status == Status.PENDING]
    db.effects.changed += [target.id for target in targets if target.live]
    db.effects.work = True
    db.effects.aborted |= bool(running)
    return running


# A bulk call can hit an undo that waits for a running step, and must not let it overtake that step.
MAY_MOVE = f"reason IS DISTINCT FROM '{Reason.SETTLING}'"

Ids: TypeAlias = Iterable[Id] | QuerySet[Any]

#: Picks, from a level's children, those that a walk goes on to.
Follow: TypeAlias = Callable[[list[Child]], list[Child]]

_PLAIN_PROJECTIONS = ((), ("pk",), ("workflow_uuid",))


def id_list(ids: object, what: str) -> list[str]:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise InvalidArgument(f"{what}, not {arguments.shown(ids)}.")
    return [arguments.workflow_id(id) for id in ids]


class Targets:
    def __init__(self, call: DurableCall, verb: str, ids: Ids) -> None:
        self._caller, self._verb = call.caller, verb
        self._given: list[str] | QuerySet[Any]
        if not isinstance(ids, QuerySet):
            self._given = id_list(ids, f"{verb}_many() takes a list of ids or a queryset")
        elif tuple(ids.query.values_select) in _PLAIN_PROJECTIONS:
            self._given = ids
        else:
            raise InvalidArgument(
                f"{verb}_many() acts on a queryset's own rows, and this one selects "
                f"{', '.join(ids.query.values_select)}. To use those as ids, pass list(queryset)."
            )

    def ids(self) -> list[str]:
        """A queryset is read here, inside the call's transaction, and so never on a replay."""
        given = self._given
        return list(dict.fromkeys(rows.ids_of(given) if isinstance(given, QuerySet) else given))

    def lock_all(self, db: Database, ids: list[str], mode: str = "no key update") -> list[Target]:
        """In the order given. One that is missing fails the call."""
        if self._verb != "fork":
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
        return self._walk(db, roots, "no key update", _all_but_undo if children else None)

    def lock_to_delete(self, db: Database, ids: list[str], *, children: bool) -> list[Target]:
        follow: Follow | None = None
        if children:
            self._check_isolation(db)
            follow = list
        elif isinstance(self._given, QuerySet) and not self._given.query.is_sliced:
            follow = self._latecomers
        return self._walk(db, {id: id for id in ids}, "update", follow)

    def _latecomers(self, children: list[Child]) -> list[Child]:
        """Those that have joined the queryset since it was read, which an erasure must not miss."""
        members = set(self.ids()) if children else set()
        return [child for child in children if child.id in members]

    def _walk(
        self, db: Database, roots: Mapping[str, str], mode: str, follow: Follow | None
    ) -> list[Target]:
        """Locks a level at a time. Each id comes with the target on whose account it is reached.

        A child's insert holds its parent's row. So once a level is locked, a later statement sees
        all of its children, and an insert that comes afterwards fails its parent's fence.
        """
        seen, level, locked = set(roots), roots, []
        while level:
            self.refuse_caller(level)
            found = lock(db, list(level), mode)
            locked += found
            if follow is None:
                break
            children = read_children(db, [target.id for target in found])
            new = follow([child for child in children if child.id not in seen])
            level = {child.id: level[child.parent] for child in new}
            seen.update(level)
        return locked

    def refuse_caller(self, reached: Mapping[str, str]) -> None:
        if self._caller is None or (target := reached.get(id := self._caller.id)) is None:
            return
        what = "which is itself" if target == id else "whose tree holds it"
        raise SelfTarget(
            f"The workflow {id!r} cannot {self._verb} {target!r}, {what}. Return or raise "
            "instead, or have a workflow outside the tree make the call."
        )

    def _check_isolation(self, db: Database) -> None:
        if not sees_new_rows(db):
            raise UsageError(
                f"A {self._verb} with children would miss new ones inside a REPEATABLE READ or "
                "SERIALIZABLE transaction. Make the call outside it."
            )


def _all_but_undo(children: list[Child]) -> list[Child]:
    """Cancelling an undo workflow along with its tree would leave things half undone."""
    return [child for child in children if child.name != UNDO_WORKFLOW]


def check_moves(
    db: Database, targets: list[Target], queue: str | None, partition: str | None
) -> None:
    if queue is not None:
        for key in {partition or (target.partition and "any") for target in targets}:
            check_destination(db, queue, key)


async def perform_for_handles(
    call: DurableCall, name: str, work: Callable[[Database], list[str]], *, repeatable: bool = False
) -> list[Handle[Any]]:
    """``helper.write``, with a lone workflow named in the checkpoint, where retention looks."""

    def recording(db: Database) -> Outcomes:
        ids = work(db)
        return {0: Outcome.of(ids, ids[0] if len(ids) == 1 else None)}

    if call.run is None:  # Nothing is stored, so no limit on a stored value's size applies.
        return [
            Handle(id) for id in await operations.write(call, name, work, repeatable=repeatable)
        ]
    outcomes = await operations.write_outcomes(call, name, recording)
    return [Handle(id) for id in call.deliver(name, outcomes[0])]
