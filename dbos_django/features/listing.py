"""``list_workflows``: a query for workflows that a workflow's body can use.

A body cannot use the ORM for this, because the answer would differ on a replay. This call saves its
answer as a checkpoint. It writes its own SQL, because building a queryset takes longer than running
the query.
"""

import json
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, Unpack

from .. import arguments
from ..conf import config
from ..db.django_connection import DjangoConnection
from ..db.statements import Database, Row, Statement, as_json
from ..engine import operations
from ..engine.durable_call import DurableCall, async_form, sync_form
from ..inspection.filters import Condition, Filters, conditions
from ..serialization.classes import stored_in
from ..status import Status, StepName


@stored_in("dbos_django.calls.listing")
@dataclass(frozen=True)
class WorkflowInfo(arguments.Reference):
    """A workflow info describes one workflow, as it was when it was listed."""

    id: str
    name: str | None
    status: Status
    queue: str | None
    partition: str | None
    priority: int
    version: str | None
    parent: str | None
    forked_from: str | None
    attributes: dict[str, Any] | None
    created_at: datetime
    completed_at: datetime | None


async def _list_workflows(
    call: DurableCall,
    *,
    limit: int | None = None,
    offset: int = 0,
    newest_first: bool = False,
    **filters: Unpack[Filters],
) -> list[WorkflowInfo]:
    """Returns the workflows that match the filters, in the order of their creation."""
    wanted = conditions(filters)
    if (subject := filters.get("subject")) is not None:
        keys = arguments.subject_keys(subject)
        wanted.append(Condition("subjects", "contains_any", [as_json([key]) for key in keys]))
    if (app_name := config().app_name) is not None:
        wanted.append(Condition("application_name", "exact_or_null", app_name))
    page = arguments.page(limit, offset)
    query = _query(tuple(condition[:2] for condition in wanted), bool(newest_first))
    parameters = {
        f"{column}_{lookup}": as_json(value) if lookup == "contains" else value
        for column, lookup, value in wanted
    }
    parameters |= {"limit": page.stop and page.stop - page.start, "offset": page.start}

    def work(db: Database) -> list[WorkflowInfo]:
        # The best plan depends on the values, so not even a worker prepares this statement.
        return [_info(row) for row in DjangoConnection().execute(query.text, parameters)]

    return await operations.read(call, StepName.LIST_WORKFLOWS, work)


#: The SQL of each lookup.
_COMPARISONS = {
    "in": "{column} = ANY({value}::text[])",
    "startswith": "starts_with({column}, {value}::text)",
    "contains": "{column} @> {value}::jsonb",
    "contains_any": "{column} @> ANY({value}::text[]::jsonb[])",
    "exact_or_null": "({column} = {value}::text OR {column} IS NULL)",
    "gte": "{column} >= {value}::bigint",
    "lt": "{column} < {value}::bigint",
}


@lru_cache
def _query(tests: tuple[tuple[str, str], ...], newest_first: bool) -> Statement:
    """Returns the query for these pairs of a column and a lookup."""
    where = [
        _COMPARISONS[lookup].format(column=column, value=f"%({column}_{lookup})s")
        for column, lookup in tests
    ]
    direction = "DESC" if newest_first else "ASC"
    return Statement(
        "list_workflows",
        f"""
        SELECT workflow_uuid, name, status, queue_name, queue_partition_key, priority,
            application_version, parent_workflow_id, forked_from, attributes::text, created_at,
            completed_at
        FROM dbos_workflow_status WHERE {" AND ".join(where) or "true"}
        ORDER BY created_at {direction}, position {direction}
        LIMIT %(limit)s::bigint OFFSET %(offset)s::bigint
        """,
    )


def _info(row: Row) -> WorkflowInfo:
    id, name, status, queue, partition, priority, version, parent, source, text, born, ended = row
    return WorkflowInfo(
        id,
        name,
        Status(status),
        queue,
        partition,
        priority,
        version,
        parent,
        source,
        text and json.loads(text),
        arguments.from_epoch_ms(born),
        ended and arguments.from_epoch_ms(ended),
    )


list_workflows, alist_workflows = sync_form(_list_workflows), async_form(_list_workflows)
