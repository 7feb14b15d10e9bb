"""Which workflows a management call is about, and which it may not touch."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from django.db.models import QuerySet

from .. import arguments
from ..arguments import Key
from ..errors import InvalidArgument, SelfTarget, UsageError
from ..execution.call import Call
from ..store import endings, lifecycle, listing
from ..store.db import Db
from ..store.lifecycle import Target
from .limits import check_destination

Ids: TypeAlias = Iterable[Key] | QuerySet[Any]


class Targets:
    def __init__(self, call: Call, verb: str, ids: Ids) -> None:
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise InvalidArgument(f"{verb}_many() takes a list of ids or a queryset, not {ids!r}.")
        self._caller, self._verb = call.caller, verb
        self._given = (
            ids if isinstance(ids, QuerySet) else [arguments.workflow_id(id) for id in ids]
        )

    def ids(self) -> list[str]:
        """A queryset is read here, inside the call's transaction, and so never on a replay."""
        given = self._given
        return list(dict.fromkeys(listing.ids_of(given) if isinstance(given, QuerySet) else given))

    def refuse_caller(self, ids: list[str], roots: list[str] | None = None) -> None:
        caller, verb = self._caller, self._verb
        if caller is None or caller.id not in ids:
            return
        if roots is None or caller.id in roots:
            what = f"{caller.id!r}, which is itself"
        else:
            what = f"the tree of {', '.join(map(repr, roots[:20]))}, which holds it"
        raise SelfTarget(
            f"The workflow {caller.id!r} cannot {verb} {what}. Return or raise instead, or have "
            "a workflow outside the tree make the call."
        )

    def lock_all(self, db: Db, mode: str = "no key update") -> list[Target]:
        """In the order given. One that is missing fails the call."""
        ids = self.ids()
        if self._verb != "fork":
            self.refuse_caller(ids)
        found = {target.id: target for target in lifecycle.lock(db, ids, mode)}
        for id in ids:
            if id not in found:
                raise endings.not_found(id)
        return [found[id] for id in ids]

    def walk(
        self, db: Db, roots: list[str], *, children: bool, deleting: bool = False
    ) -> Iterator[list[Target]]:
        """Locks the workflows and, if asked, their descendants, a level at a time."""
        if children and not lifecycle.sees_new_rows(db):
            raise UsageError(
                f"A {self._verb} with children would miss new ones inside a REPEATABLE READ or "
                "SERIALIZABLE transaction. Make the call outside it."
            )
        # Cancelling an undo workflow along with its tree would leave things half undone.
        for level in lifecycle.levels(db, roots, with_undo=deleting) if children else [roots]:
            self.refuse_caller(level, roots)
            yield lifecycle.lock(db, level, "update" if deleting else "no key update")


def check_moves(db: Db, targets: list[Target], queue: str | None, partition: str | None) -> None:
    if queue is not None:
        for key in {partition or (target.partition and "any") for target in targets}:
            check_destination(db, queue, key)
