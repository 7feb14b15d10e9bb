"""Decides which workflows a retry continues, and carries it out.

A failure travels up a tree of workflows: a child fails, and so does the parent that waits for it.
Retrying one workflow therefore also retries the failed descendants that it waited for, and the
ancestors that failed because of it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ... import errors
from ...arguments import Id
from ...db.planner import force_indexes
from ...db.statements import Database
from ...db.transactions import Transaction
from ...engine import operations
from ...engine.durable_call import DurableCall, async_form, sync_form
from ...engine.failure_log import FailureTrace
from ...errors import WorkflowRedacted, WrongState
from ...status import Status, StepName
from ..handles import Handle
from ..lifecycle import cancelling, targets
from ..lifecycle.targets import Ids, Target, Targets, write_returning_handles
from . import tree_queries
from .traces import traces
from .tree_queries import Member


async def _retry(call: DurableCall, id: Id, new_keys: bool = False) -> Handle[Any]:
    """Continues a failed, blocked or crashed workflow from its failure, under the same id.

    The failed descendants that it needs are retried too, and so are the ancestors that failed
    because of it. Nothing that succeeded runs again. Steps keep their idempotency keys, unless
    ``new_keys`` is set. A workflow that is live or has succeeded is left alone.
    """
    return (await _retry_many(call, [id], new_keys))[0]


async def _retry_many(call: DurableCall, ids: Ids, new_keys: bool = False) -> list[Handle[Any]]:
    """Retries several workflows in one transaction. If one is refused, none is retried."""
    targets = Targets(call, "retry", ids)
    return await write_returning_handles(
        call, StepName.RETRY, lambda db: _retry_trees(db, targets, new_keys)[0]
    )


async def _retry_and_list(call: DurableCall, ids: Ids, new_keys: bool = False) -> list[str]:
    """Like ``retry_many``, but returns every retried id, for the admin and the command to show."""
    targets = Targets(call, "retry", ids)
    return await operations.write(
        call, StepName.RETRY, lambda db: _retry_trees(db, targets, new_keys)[1]
    )


retry, aretry = sync_form(_retry), async_form(_retry)
retry_many, aretry_many = sync_form(_retry_many), async_form(_retry_many)
retry_and_list = sync_form(_retry_and_list)


@dataclass
class RetryPlan:
    """What a retry would do if it were made now."""

    #: The workflows to retry, each with the checkpoints to remove from its history.
    traces: dict[str, FailureTrace] = field(default_factory=dict)
    #: Every workflow that was looked at, whether it is retried or not.
    members: dict[str, Member] = field(default_factory=dict)
    #: The workflows that were not asked for, each with the relative that causes its retry.
    ancestors: dict[str, str] = field(default_factory=dict)
    descendants: dict[str, str] = field(default_factory=dict)
    #: Failed workflows outside the tree, each with one that waits for it. They are not retried.
    outsiders: dict[str, str] = field(default_factory=dict)

    @property
    def ids(self) -> list[str]:
        return list(self.traces)


def preview(ids: list[str]) -> RetryPlan:
    """Returns the plan for retrying these workflows, or raises what the retry would raise."""

    def work(db: Database) -> RetryPlan:
        with force_indexes(db):
            return plan(db, ids)

    return Transaction(work, repeatable=True).commit()


def retry_awaited(db: Database, ids: list[str]) -> list[str]:
    """Retries the failed descendants that these blocked workflows need, and returns their ids.

    The transaction must have locked the workflows, and not yet requeued them. Nothing is refused:
    a descendant that was compensated, redacted, cancelled or stopped after crashes stays so.
    """

    def make_plan() -> RetryPlan:
        planner = _Planner(db)
        planner.add_descendants(
            [member.id for member in planner.read(ids)],
            lambda m: m.status == Status.ERROR and m.undo_id is None and not m.is_redacted,
        )
        return planner.plan

    return _carry_out(db, make_plan, new_keys=False) if ids else []


def _retry_trees(db: Database, targets: Targets, new_keys: bool) -> tuple[list[str], list[str]]:
    """Returns the ids that were asked for, and those that were retried."""
    ids = targets.ids()
    targets.refuse_caller({id: id for id in ids})
    return ids, _carry_out(db, lambda: plan(db, ids), new_keys=bool(new_keys))


def _carry_out(db: Database, make_plan: Callable[[], RetryPlan], *, new_keys: bool) -> list[str]:
    """Locks the workflows in the plan and requeues them. Returns their ids.

    The tree may change before it is locked, so the plan is made again until all of its rows were
    locked beforehand. Nearly always one statement takes all the locks, in id order. So two retries
    that start at different places in a tree do not deadlock, and the second has nothing to do.
    """
    locked: dict[str, Target] = {}
    with force_indexes(db):
        found = make_plan()
        while unlocked := [id for id in found.traces if id not in locked]:
            locked |= {target.id: target for target in targets.lock(db, unlocked)}
            found = make_plan()
        if found.traces:
            corrected = {id: t for id, t in found.traces.items() if t != found.members[id].trace}
            tree_queries.requeue(
                db, [locked[id] for id in found.traces], corrected, new_keys=new_keys
            )
    return found.ids


def plan(db: Database, ids: list[str]) -> RetryPlan:
    """Works out a retry without changing anything. Raises if the retry is not allowed."""
    planner = _Planner(db)
    planner.read(ids)
    for id in ids:
        if (member := planner.plan.members.get(id)) is None:
            raise errors.not_found(id)
        if member.retryable or member.status == Status.CANCELLED:
            planner.add(id)
    planner.add_ancestors()
    planner.add_descendants(planner.plan.ids, lambda member: True)
    planner.add_timed_out_trees()
    _check_allowed(planner.plan)
    return planner.plan


def _check_allowed(plan: RetryPlan) -> None:
    """Refuses a plan that includes a redacted, compensated or cancelled workflow."""
    # Compensated workflows are reported first, because the advice to resume would not help them.
    for id in sorted(plan.traces, key=lambda id: plan.members[id].undo_id is None):
        member = plan.members[id]
        if id in plan.ancestors:
            about = f"{plan.ancestors[id]!r} cannot be retried: its ancestor {id!r}, which failed "
            about += "because of it,"
        elif id in plan.descendants:
            about = f"{plan.descendants[id]!r} cannot be retried: it needs {id!r}, which"
        else:
            about = f"{id!r} cannot be retried: it"
        if member.is_redacted:
            raise WorkflowRedacted(f"The workflow {about} has been redacted.")
        if member.undo_id is not None:
            raise WrongState(
                f"The workflow {about} has been compensated by {member.undo_id!r}, so a retry "
                f"would build on steps that were undone. Rewind or fork {id!r} from step 1 instead."
            )
        # A timeout is a failure of the descendant, but a cancel was somebody's decision.
        if member.status == Status.CANCELLED and not (member.timed_out and id in plan.descendants):
            remedy = f"Resume {id!r} first" if id in plan.descendants else "Resume it instead"
            raise WrongState(f"The workflow {about} was cancelled. {remedy}.")


class _Planner:
    """Builds a ``RetryPlan``. It reads the tree level by level, and each workflow only once."""

    def __init__(self, db: Database) -> None:
        self.db, self.plan = db, RetryPlan()
        self._traces: dict[str, FailureTrace] = {}
        self._outside: set[tuple[str, str]] = set()

    def read(self, ids: Iterable[str]) -> list[Member]:
        known, wanted = self.plan.members, dict.fromkeys(ids)
        if new := [id for id in wanted if id not in known]:
            found = tree_queries.members(self.db, new)
            known |= {member.id: member for member in found}
            self._traces |= traces(self.db, found)
        return [known[id] for id in wanted if id in known]

    def add(self, id: str) -> None:
        self.plan.traces[id] = self._traces[id]

    def _failed_awaited(self, waiters: list[str]) -> list[tuple[str, Member]]:
        """Pairs each waiter with the failed or cancelled descendants that it waited for."""
        pairs = [(waiter, id) for waiter in waiters for id in self._traces[waiter]["awaited"]]
        found = {
            member.id: member
            for member in self.read(id for _, id in pairs)
            if member.retryable or member.status == Status.CANCELLED
        }
        pairs = [(waiter, id) for waiter, id in pairs if id in found]
        distant = {(waiter, id) for waiter, id in pairs if found[id].parent != waiter}
        outside = distant - tree_queries.descendants_among(self.db, list(distant))
        self._outside |= outside
        return [(waiter, found[id]) for waiter, id in pairs if (waiter, id) not in outside]

    def add_ancestors(self) -> None:
        """Adds the ancestors that failed because of the workflows in the plan."""
        plan, waiters = self.plan, defaultdict(list)
        ancestry = self.read(tree_queries.with_ancestors(self.db, plan.ids))
        for waiter, needed in self._failed_awaited(
            [member.id for member in ancestry if member.retryable]
        ):
            waiters[needed.id].append(waiter)
        reached = plan.ids
        for id in reached:
            for waiter in waiters[id]:
                if waiter not in plan.traces:
                    self.add(waiter)
                    plan.ancestors[waiter] = id
                    reached.append(waiter)

    def add_descendants(self, level: list[str], include: Callable[[Member], bool]) -> None:
        """Adds the failed descendants that these waited for, and so on down the tree."""
        plan = self.plan
        while level:
            needs, level = self._failed_awaited(level), []
            for waiter, member in needs:
                if member.id not in plan.traces and include(member):
                    self.add(member.id)
                    plan.descendants[member.id] = waiter
                    level.append(member.id)
        plan.outsiders = {
            id: waiter
            for waiter, id in sorted(self._outside)
            if waiter in plan.traces and id not in plan.traces
        }

    def add_timed_out_trees(self) -> None:
        """Adds the descendants that the same deadline cancelled as a workflow in the plan."""
        plan = self.plan
        timed_out = [id for id in plan.traces if plan.members[id].timed_out]
        for member in self.read(sorted(cancelling.cancelled_with(self.db, timed_out))):
            if member.id not in plan.traces and member.parent is not None:
                self.add(member.id)
                plan.descendants[member.id] = member.parent
