"""The SQL with which a worker counts the waiting workflows of partitions, and claims them.

``claiming.py`` decides how many to claim, and ``waiting_work.py`` explains the terms.
"""

import os
from functools import partial
from typing import NamedTuple, TypedDict

from ...db.statements import LIVE, Database, Statement, keyed
from ...engine.claim import SMALL_BYTES, Claim
from .bookmarks import Bookmark
from .usage import rate_use
from .waiting_work import (
    CAN_RUN,
    FRESH,
    PARTITION,
    Search,
    all_forms,
    first_in_line,
    form_name,
    front_of,
)


class Partition(NamedTuple):
    """A partition holds the counts that decide how many workflows of one key can be claimed."""

    key: str
    #: How many claimable workflows have run before, and how many have not. Counting stops at the
    #: number that the worker has room for.
    resuming: int
    fresh: int
    #: How many have started and not ended. Counting stops at ``partition_concurrency``.
    in_progress: int
    #: How many starts still count against the partition's rate limit, and when the oldest stops.
    starts: int
    next_start: int | None


def _partitions_statement(by_name: bool, in_order: bool) -> Statement:
    def first_key(comparison: str) -> str:
        return front_of(by_name, f"{PARTITION} AS key", f"{PARTITION} {comparison}", "key", "1")

    def count(fresh: str) -> str:
        if in_order and fresh == "true":
            return f"SELECT count(*) FROM ({first_in_line('*', 'page.key')}) head WHERE {CAN_RUN}"
        # Postgres would simplify a plain "= false" to IS NOT NULL, which is not in the index, and
        # then read the whole partition. It cannot simplify a comparison with a subquery.
        where = f"{PARTITION} = page.key AND {FRESH} = (SELECT {fresh}) AND {CAN_RUN}"
        order = "priority, position"
        return (
            f"SELECT count(*) FROM ({front_of(by_name, order, where, order, '%(room)s::int')}) few"
        )

    return Statement(
        form_name("partitions", by_name, in_order),
        f"""
        WITH RECURSIVE page(key, n) AS (
            SELECT ({first_key(">= %(first)s::text")}), 1
            UNION ALL
            SELECT ({first_key("> page.key")}), n + 1
            FROM page WHERE key IS NOT NULL AND n < %(count)s::int
        )
        SELECT key, ({count("false")}), ({count("true")}), (
            SELECT count(*) FROM (
                SELECT FROM dbos_workflow_status
                WHERE queue_name = %(queue)s::text AND queue_partition_key = page.key
                    AND started_at_epoch_ms IS NOT NULL AND status IN {LIVE}
                LIMIT %(concurrency)s::int
            ) in_progress
        ), rate.*
        FROM page, LATERAL ({rate_use("nullif(page.key, '')")}) rate
        WHERE key IS NOT NULL
        """,
    )


_PARTITIONS = all_forms(_partitions_statement)


def partitions(db: Database, search: Search, first: str, count: int, room: int) -> list[Partition]:
    """Returns up to ``count`` partitions that have work, in key order from the key ``first``."""
    concurrency = search.backlog.limits.get("partition_concurrency") or 0
    rows = search.run(db, _PARTITIONS, first=first, count=count, room=room, concurrency=concurrency)
    return [Partition(*row) for row in rows]


class Quota(TypedDict):
    """A quota says how many workflows to claim from one partition."""

    key: str
    take: int
    #: How many of them may be fresh.
    starts: int


def claim_columns(*, fresh: str, inputs: str, left_out_bytes: str) -> str:
    """Returns SQL for the fields of a ``Claim``, from a workflow's row and these expressions."""
    return f"""
        workflow_uuid, name, {inputs}, serialization, run_key::text, owner_xid, queue_name,
        queue_partition_key, updated_at, workflow_deadline_epoch_ms, {fresh}, claims,
        forked_from IS NOT NULL, coalesce(recovery_attempts, 0), on_trial, context, subjects::text,
        created_at, priority, attributes::text, parent_workflow_id IS NOT NULL,
        coalesce(outages, 0), {left_out_bytes}, call_id
    """


def _pick(by_name: bool, where: str = "true", order: str = "fresh, priority, position") -> str:
    """SQL that locks the first workflows that a quota can take."""
    return front_of(
        by_name,
        columns=f"workflow_uuid AS id, {FRESH} AS fresh, priority, position",
        where=f"{PARTITION} = quota.key AND {where} AND {CAN_RUN}",
        order=order,
        limit="quota.take",
        lock="FOR NO KEY UPDATE SKIP LOCKED",
    )


def _pick_around_bookmark(by_name: bool) -> str:
    """The same from three stretches of the index, of which it reads only as many as it needs."""
    is_fresh = f"{FRESH} = (SELECT true)"
    stretches = (
        f"{FRESH} = (SELECT false)",
        f"{is_fresh} AND priority < (%(priority)s)::int",
        f"{is_fresh} AND (priority, position) >= ((%(priority)s)::int, %(position)s::bigint)",
    )
    picks = (f"SELECT * FROM ({_pick(by_name, s, 'priority, position')}) s" for s in stretches)
    return f"{' UNION ALL '.join(picks)} LIMIT quota.take"


def _claim_statement(by_name: bool, in_order: bool, *, bookmarked: bool = False) -> Statement:
    front = _pick_around_bookmark(by_name) if bookmarked else _pick(by_name)
    columns = claim_columns(
        fresh="fresh",
        inputs=f"CASE WHEN size <= {SMALL_BYTES} THEN inputs END",
        left_out_bytes=f"CASE WHEN size > {SMALL_BYTES} THEN size ELSE 0 END",
    )
    is_next = f"WHERE NOT fresh OR id = ({first_in_line('workflow_uuid', 'quota.key')})"
    return Statement(
        form_name("claim" + "_bookmarked" * bookmarked, by_name, in_order),
        f"""
        WITH picked AS MATERIALIZED (
            SELECT front.*, quota.starts, row_number() OVER (
                PARTITION BY quota.key, fresh ORDER BY priority, position
            ) AS place
            FROM json_to_recordset(%(quotas)s::json) AS quota(key text, take int, starts int),
            LATERAL ({front}) front {is_next if in_order else ""}
        ),
        claimed AS (
            UPDATE dbos_workflow_status w SET
                status = 'PENDING', owner_xid = %(owner)s::text, executor_id = %(worker)s::text,
                reason = NULL, detail = NULL, claims = claims + 1, updated_at = (SELECT dbos_now()),
                started_at_epoch_ms = coalesce(started_at_epoch_ms, (SELECT dbos_now())),
                workflow_deadline_epoch_ms =
                    least(workflow_deadline_epoch_ms, (SELECT dbos_now()) + workflow_timeout_ms),
                application_version = coalesce(application_version, %(version)s::text),
                application_name = coalesce(application_name, %(app)s::text)
            FROM picked
            WHERE w.workflow_uuid = {keyed("picked.id")}
                AND (NOT picked.fresh OR picked.place <= picked.starts)
            RETURNING w.*, picked.fresh
        )
        SELECT {columns}
        FROM claimed w LEFT JOIN LATERAL (
            -- Postgres knows the length of a long text without reading it.
            SELECT inputs, octet_length(inputs) AS size FROM dbos_workflow_input i
            WHERE i.workflow_uuid = w.workflow_uuid LIMIT 1
        ) input ON true
        ORDER BY fresh, priority, position
        """,
    )


_CLAIM = all_forms(_claim_statement)
_CLAIM_BOOKMARKED = all_forms(partial(_claim_statement, bookmarked=True))


def claim(
    db: Database, search: Search, quotas: list[Quota], bookmark: Bookmark | None = None
) -> list[Claim]:
    """Makes the worker the owner of each quota's workflows. Those that have run before go first."""
    owner = f"{search.worker.process}.{os.urandom(8).hex()}"
    forms, place = (_CLAIM_BOOKMARKED, bookmark._asdict()) if bookmark else (_CLAIM, {})
    rows = search.run(db, forms, worker=search.worker.id, owner=owner, quotas=quotas, **place)
    return [Claim(*row) for row in rows]
