"""Implements ``redact()`` of a workflow queryset."""

from collections import deque
from functools import partial
from typing import NamedTuple

from ...db.planner import force_indexes
from ...db.statements import Database, Statement, each
from ...engine import operations
from ...engine.durable_call import DurableCall, async_form, sync_form
from ...redaction import Redaction
from ...status import StepName
from ..lifecycle import targets
from ..lifecycle.targets import Ids, Targets
from . import holders, payloads

#: How many workflows are redacted in one transaction.
BATCH = 500


class _Batch(NamedTuple):
    """The result of one transaction."""

    redacted: int
    skipped: list[str]
    #: The children and forks of its workflows.
    offspring: list[str]


class _Pass:
    """A pass goes through the chosen workflows, and through the offspring that it finds."""

    def __init__(self, ids: list[str]) -> None:
        self.todo, self._seen = deque(ids), set(ids)
        self.redacted = 0
        self.skipped: list[str] = []

    def next_ids(self) -> list[str]:
        return [self.todo.popleft() for _ in range(min(BATCH, len(self.todo)))]

    def record(self, batch: _Batch) -> None:
        self.redacted += batch.redacted
        self.skipped += batch.skipped
        self.todo.extend(id for id in batch.offspring if id not in self._seen)
        self._seen.update(batch.offspring)


async def _redact(call: DurableCall, ids: Ids) -> Redaction:
    """Removes the payloads of ended workflows, and of their descendants and forks."""
    chosen = Targets(call, "redact", ids)

    def all_at_once(db: Database) -> tuple[int, list[str]]:
        progress = _Pass(chosen.ids())
        while batch := progress.next_ids():
            progress.record(_redact_batch(db, batch))
        return progress.redacted, progress.skipped

    if call.run is not None:  # A body's call is one transaction, which saves its checkpoint too.
        return Redaction(*await operations.write(call, StepName.REDACT, all_at_once))
    progress = _Pass(await operations.read(call, StepName.REDACT, lambda db: chosen.ids()))
    while batch := progress.next_ids():
        work = partial(_redact_batch, ids=batch)
        progress.record(await operations.write(call, StepName.REDACT, work, repeatable=True))
    return Redaction(progress.redacted, progress.skipped)


redact, aredact = sync_form(_redact), async_form(_redact)

_OFFSPRING = Statement(
    "offspring",
    f"""
    SELECT DISTINCT found.* FROM {each("ids")} id, LATERAL (
        SELECT workflow_uuid FROM dbos_workflow_status WHERE parent_workflow_id = id
        UNION ALL
        SELECT workflow_uuid FROM dbos_workflow_status WHERE forked_from = id
        OFFSET 0
    ) found
    """,
)


def _redact_batch(db: Database, ids: list[str]) -> _Batch:
    with force_indexes(db):
        # This lock waits for a fork or a send that is under way, so what that has written is found
        # below. Live workflows are not locked, since that would hold them up for nothing.
        live, ended = holders.split_by_status(db, ids)
        locked = targets.lock(db, ended, targets.EXCLUSIVE)
        kept = {target.id for target in locked if target.live}
        kept |= holders.needed_by_live_workflows(db, ended)
        ready = [target.id for target in locked if target.id not in kept]

        # A workflow that has read a result may have put it into its own, and so on upwards.
        level = ready
        while level:
            filled = payloads.clear_results(db, level)
            level = payloads.clear_copies(db, holders.copies(db, level, filled))
        payloads.clear_everything_else(db, ready)
        offspring = [id for (id,) in db.run(_OFFSPRING, ids=ids)]
    return _Batch(len(ready), sorted({*live, *kept}), offspring)
