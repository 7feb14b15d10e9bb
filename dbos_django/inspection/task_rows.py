"""Reads everything that a Django task result shows, in one query."""

from typing import NamedTuple

from ..db.statements import Database, Row, Statement


class Stored(NamedTuple):
    """This holds the columns of the workflow that runs a task, with its input and its result."""

    name: str
    queue: str
    priority: int
    attributes: str | None
    created_at: int
    started_at: int | None
    updated_at: int
    claims: int
    worker: str | None
    inputs: str | None
    input_format: str | None
    status: str
    reason: str | None
    ended_at: int | None
    output: str | None
    error: str | None
    format: str | None


_READ = Statement(
    "read_task",
    """
    SELECT name, queue_name, priority, attributes::text, created_at, started_at_epoch_ms,
        updated_at, claims, executor_id, inputs, w.serialization, status, reason, completed_at,
        output, error, coalesce(o.serialization, w.serialization)
    FROM dbos_workflow_status w
    LEFT JOIN dbos_workflow_input USING (workflow_uuid)
    LEFT JOIN dbos_workflow_output o USING (workflow_uuid)
    WHERE workflow_uuid = %(id)s::text
    """,
)


def read(db: Database, id: str) -> Row | None:
    """Returns the fields of ``Stored`` as a plain row, or None if there is no such workflow."""
    return next(iter(db.run(_READ, id=id)), None)
