"""The pieces of SQL that read the front of a queue, which snapshots and claims are built from.

No statement may cost more as a queue gets longer, so each one reads a few entries of one of two
indexes:

- ``dbos_ready`` holds each partition's waiting workflows in the order in which they are claimed.
- ``dbos_ready_by_name`` holds them in that order for each workflow name. A worker uses it when the
  queue has workflows whose code the worker lacks, so that it never has to read past those.

Here, the workflows of a queue that have no partition key count as one partition, with the key "".
A workflow is *fresh* until it is first claimed, and that first claim is a *start*.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

from ...conf import config
from ...db.statements import Database, Statement, among, each
from ...engine.claim import Claimant
from ...status import EXCLUSIVE_QUEUE, Reason

# Postgres uses an index only if a query spells these exactly as the index does (see the models).
INDEXED_NAME_LENGTH = 100
INDEXED_NAME = f'(left(name, {INDEXED_NAME_LENGTH}) COLLATE "C")'
PARTITION = "coalesce(queue_partition_key, '')"
FRESH = "(started_at_epoch_ms IS NULL)"
WAITING = "status = 'ENQUEUED'"
WAITING_BY_NAME = "lower(status) = 'enqueued'"


class Backlog(NamedTuple):
    """A backlog describes one queue that has workflows waiting and is not paused."""

    queue: str
    has_partitions: bool
    limits: dict[str, Any]
    #: The distinct names of the waiting workflows, shortened as in the index.
    names: Sequence[str] = ()


CAN_RUN = f"""
    name = {among("names")}
    AND coalesce(application_version = %(version)s::text, true)
    AND coalesce(application_name = %(app)s::text, true)
    AND (reason = '{Reason.BLOCKED}' AND blocked_by ? %(code)s::text) IS NOT TRUE
    AND coalesce((coalesce(recovery_attempts, 0) > 0) = %(crashed)s::bool, true)
"""


#: A claim sends up to this many names, whether or not a workflow is waiting under each.
_FEW_NAMES = 100


class Search(NamedTuple):
    """A search says which of a queue's workflows one worker is looking for."""

    worker: Claimant
    backlog: Backlog
    #: The names of the workflows that the worker can run now.
    names: list[str]

    def run(
        self, db: Database, forms: dict[tuple[bool, bool], Statement], **parameters: object
    ) -> list[tuple[Any, ...]]:
        """Runs a statement, in its by-name form if the queue has names that the worker lacks."""
        settings = config()
        known = {name[:INDEXED_NAME_LENGTH] for name in self.names}
        wanted = [name for name in self.backlog.names if name in known]
        by_name, names = len(wanted) < len(self.backlog.names), self.names
        if len(names) > _FEW_NAMES:
            # Every step is a name too. A workflow of another name that has arrived since the
            # snapshot is found by the next one.
            waiting = set(wanted)
            names = [name for name in names if name[:INDEXED_NAME_LENGTH] in waiting]
        if by_name:
            parameters["wanted"] = wanted
        return db.run(
            forms[by_name, self.backlog.queue == EXCLUSIVE_QUEUE],
            queue=self.backlog.queue,
            names=names,
            code=self.worker.code,
            crashed=self.worker.crashed,
            version=settings.app_version,
            app=settings.app_name,
            **parameters,
        )


def front_of(
    by_name: bool, columns: str, where: str, order: str, limit: str, lock: str = ""
) -> str:
    """SQL for the first few waiting workflows of the queue that meet a condition.

    The by-name form reads that many for each name, and keeps the first of them all.
    """
    rest = f"queue_name = %(queue)s::text AND {where} ORDER BY {order} LIMIT {limit} {lock}"
    if not by_name:
        return f"SELECT {columns} FROM dbos_workflow_status WHERE {WAITING} AND {rest}"
    return f"""
        SELECT of_name.* FROM unnest(ARRAY(SELECT {each("wanted")})) wanted, LATERAL (
            SELECT {columns} FROM dbos_workflow_status
            WHERE {WAITING_BY_NAME} AND {INDEXED_NAME} = wanted AND {rest}
        ) of_name
        ORDER BY {order} LIMIT {limit}
    """


def first_in_line(columns: str, key: str) -> str:
    """SQL for the next workflow to begin in a partition, whether or not this worker can run it.

    Exclusive workflows begin strictly in order. Elsewhere, one that is locked for a moment, or that
    this worker has no thread or no code for, is overtaken.
    """
    where = f"{PARTITION} = {key} AND {FRESH} = (SELECT true)"
    return front_of(False, columns, where, "priority, position", "1")


def all_forms(build: Callable[[bool, bool], Statement]) -> dict[tuple[bool, bool], Statement]:
    """Builds a statement's forms: by name or not, and strictly in order or not."""
    return {form: build(*form) for form in product((False, True), (False, True))}


def form_name(name: str, by_name: bool, in_order: bool) -> str:
    return name + "_by_name" * by_name + "_in_order" * in_order
