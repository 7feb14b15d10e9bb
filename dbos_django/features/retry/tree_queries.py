"""The SQL that ``retry`` uses to read failed workflows and their trees, and to requeue them."""

from collections import defaultdict
from typing import NamedTuple

import orjson

from ...conf import config
from ...db.statements import Database, Statement, among, each, keyed
from ...engine.failure_log import FailureTrace
from ...inspection import stuck
from ...status import DEFAULT_QUEUE, FAILED, SERVED_WITH_DEFAULT, Reason, Status
from ..lifecycle import resuming
from ..lifecycle.targets import Target
from . import reopening


class Member(NamedTuple):
    """A workflow in the tree that a retry looks at."""

    id: str
    name: str
    status: str
    reason: str | None
    parent: str | None
    undo_id: str | None
    failed_step: str | None
    is_redacted: bool
    trace: FailureTrace | None

    @property
    def blocked(self) -> bool:
        return stuck.means_blocked(self.status, self.reason)

    @property
    def retryable(self) -> bool:
        """Whether it has failed, is blocked, or was stopped after repeated crashes."""
        return self.blocked or self.status in FAILED

    @property
    def timed_out(self) -> bool:
        return self.status == Status.CANCELLED and self.reason == Reason.DEADLINE


_MEMBERS = Statement(
    "retry_members",
    f"""
    SELECT w.* FROM {each("ids")} id, LATERAL (
        SELECT workflow_uuid, name, status, reason, parent_workflow_id, undo_id, failed_step,
            redacted_at IS NOT NULL, failure::text
        FROM dbos_workflow_status WHERE workflow_uuid = id LIMIT 1
    ) w
    """,
)


def members(db: Database, ids: list[str]) -> list[Member]:
    rows = db.run(_MEMBERS, ids=ids)
    return [Member._make([*row[:-1], row[-1] and orjson.loads(row[-1])]) for row in rows]


_ANCESTORS = Statement(
    "ancestors",
    f"""
    WITH RECURSIVE ancestry(id) AS (
        SELECT id COLLATE "C" FROM {each("ids")} id
        UNION
        SELECT (
            SELECT parent_workflow_id FROM dbos_workflow_status WHERE workflow_uuid = ancestry.id
        )
        FROM ancestry WHERE id IS NOT NULL
    )
    SELECT id FROM ancestry WHERE id IS NOT NULL
    """,
)


def with_ancestors(db: Database, ids: list[str]) -> list[str]:
    return [id for (id,) in db.run(_ANCESTORS, ids=ids)]


# A workflow also counts as a child of any workflow whose history has a checkpoint for starting it,
# whatever its parent_workflow_id says. A fork shares the children of its source, and a start with
# an id or a key may have found a workflow that already existed.
_DESCENDANTS = Statement(
    "descendants_among",
    """
    WITH RECURSIVE ancestry(waiter, awaited, id) AS (
        SELECT waiter, awaited, awaited COLLATE "C"
        FROM json_to_recordset(%(pairs)s::json) AS r(waiter text, awaited text)
        UNION
        SELECT waiter, awaited,
            (SELECT parent_workflow_id FROM dbos_workflow_status WHERE workflow_uuid = ancestry.id)
        FROM ancestry WHERE id <> waiter
    )
    SELECT DISTINCT waiter, awaited FROM ancestry
    WHERE id = waiter OR EXISTS (
        SELECT FROM (
            SELECT workflow_uuid, function_name FROM dbos_operation_outputs
            WHERE child_workflow_id = ancestry.id OFFSET 0
        ) handle
        WHERE workflow_uuid = waiter AND NOT starts_with(function_name, 'DBOS.') OFFSET 0
    )
    """,
)


def descendants_among(db: Database, pairs: list[tuple[str, str]]) -> set[tuple[str, str]]:
    """Returns the pairs in which the second workflow is a descendant of the first."""
    given = [{"waiter": waiter, "awaited": awaited} for waiter, awaited in pairs]
    return {(waiter, id) for waiter, id in db.run(_DESCENDANTS, pairs=given)} if given else set()


_FAILED_POSITIONS = Statement(
    "failed_positions",
    f"""
    SELECT id, function_id FROM {each("ids")} id, LATERAL (
        SELECT function_id FROM dbos_operation_outputs
        WHERE workflow_uuid = id AND error IS NOT NULL AND superseded IS NOT TRUE OFFSET 0
    ) failed
    """,
)


def failed_positions(db: Database, ids: list[str]) -> defaultdict[str, set[int]]:
    found = defaultdict(set)
    for id, position in db.run(_FAILED_POSITIONS, ids=ids) if ids else ():
        found[id].add(position)
    return found


class Checkpoint(NamedTuple):
    """The parts of a checkpoint from which a trace is inferred."""

    position: int
    name: str
    child: str | None
    error: str | None
    format: str | None
    #: When its first attempt began.
    started: int
    completed: int


_CHECKPOINTS = Statement(
    "retry_checkpoints",
    f"""
    SELECT id, step.* FROM {each("ids")} id, LATERAL (
        SELECT function_id, function_name, child_workflow_id, error, serialization,
            coalesce(least(started_at_epoch_ms, (
                SELECT min(started_at_epoch_ms) FROM dbos_step_attempts
                WHERE workflow_uuid = id AND function_id = o.function_id
            )), 0),
            coalesce(completed_at_epoch_ms, 0)
        FROM dbos_operation_outputs o WHERE workflow_uuid = id AND superseded IS NOT TRUE
        ORDER BY function_id
    ) step
    """,
)


def checkpoints(db: Database, ids: list[str]) -> defaultdict[str, list[Checkpoint]]:
    """Returns each workflow's checkpoints in order, without their results."""
    found = defaultdict(list)
    for id, *fields in db.run(_CHECKPOINTS, ids=ids):
        found[id].append(Checkpoint(*fields))
    return found


_SET_TRACES = Statement(
    "set_traces",
    f"""
    UPDATE dbos_workflow_status w SET failure = r.trace
    FROM json_to_recordset(%(traces)s::json) AS r(id text, trace jsonb)
    WHERE w.workflow_uuid = {keyed("r.id")}
    """,
)

# A retried workflow moves to the version of the process that asks for the retry, because the fix is
# usually there and not in the version that failed. If no live worker has that version, the version
# is cleared, so that any worker may claim the workflow.
_SET_VERSION_AND_KEY = Statement(
    "set_version_and_key",
    f"""
    UPDATE dbos_workflow_status SET
        run_key = CASE WHEN %(new_keys)s::bool THEN gen_random_uuid() ELSE run_key END,
        application_version = (
            SELECT application_version FROM dbos_workers
            WHERE application_version = %(version)s::text AND NOT stopping
                AND heartbeat_at + lease_ms > (SELECT dbos_now())
                AND (
                    queues IS NULL OR queues ? queue_name
                    OR queues ? '{DEFAULT_QUEUE}' AND queue_name IN {SERVED_WITH_DEFAULT}
                )
            LIMIT 1
        )
    WHERE workflow_uuid = {among("ids")}
    """,
)


def requeue(
    db: Database, locked: list[Target], corrected: dict[str, FailureTrace], *, new_keys: bool
) -> None:
    """Removes the failures from locked workflows' histories, and puts them on their queues.

    ``corrected`` has the traces to use for rows whose own are missing or out of date.
    """
    ids = [target.id for target in locked]
    if corrected:
        db.run(_SET_TRACES, traces=[{"id": id, "trace": t} for id, t in corrected.items()])
    reopening.reopen(db, ids)
    db.run(_SET_VERSION_AND_KEY, ids=ids, new_keys=new_keys, version=config().app_version)
    resuming.requeue(db, locked, None, None)
