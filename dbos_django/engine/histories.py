"""Reads a workflow's history: the checkpoints and unfinished calls that a replay goes through."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from ..db.statements import (
    LIVE,
    STATUS_NO_INDEX,
    Database,
    Row,
    Statement,
    each,
)
from ..status import StepName
from . import journal
from .claim import SMALL_BYTES
from .journal import Entry
from .outcomes import Outcome


class UnfinishedStep(NamedTuple):
    """A call that has begun and has no checkpoint yet.

    It is either a step, of which this is the latest failed attempt, or a wait that was suspended.
    """

    name: str
    #: The number of the attempt, or 0 for a wait.
    number: int
    started: int
    #: When the next attempt is due, or when the wait times out.
    due: int | None
    #: Set if children do the call's work. See ``features.call_children``.
    call_id: str | None = None
    fingerprint: int | None = None


@dataclass(slots=True)
class History:
    """Everything that earlier runs of a workflow have recorded, by step id."""

    #: The name of the call and the outcome, for each checkpoint.
    steps: dict[int, tuple[str, Outcome]] = field(default_factory=dict)
    unfinished: dict[int, UnfinishedStep] = field(default_factory=dict)
    fingerprints: dict[int, int] = field(default_factory=dict)
    #: The names of the checkpoints that a retry has superseded, which a replay skips. They are not
    #: in ``steps``.
    superseded: dict[int, str] = field(default_factory=dict)
    #: The steps that have no checkpoint, and whose attempts have left ``drafts`` in a stream.
    drafted: set[int] = field(default_factory=set)
    #: If it was too large to come with the claim, and so is still empty: its size, or for one with
    #: very many steps, the size of a part. See ``large_reads``.
    left_out_bytes: int = 0
    #: The stored rows of an async body's journal, by their numbers. See ``journal``.
    journal_rows: dict[int, list[Any]] = field(default_factory=dict)

    @property
    def journal(self) -> list[Entry]:
        """The journal's entries that are in force."""
        return journal.parse(rows for _, rows in sorted(self.journal_rows.items()))

    def add(self, row: Sequence[Any]) -> None:
        """Adds a checkpoint or an unfinished step, as the statements below return them."""
        position, name, fingerprint, is_superseded = row[0], row[1], row[9], row[10]
        if position < 0:
            self.journal_rows[-position] = orjson.loads(row[2])
        elif name is None:
            self.drafted.add(position)
        elif row[6] is not None:
            self.unfinished[position] = UnfinishedStep(
                name, row[6], row[7], row[8], row[5], fingerprint
            )
        elif is_superseded:
            self.superseded[position] = name
        else:
            self.steps[position] = name, Outcome(*row[2:6])
            if fingerprint is not None:
                self.fingerprints[position] = fingerprint

    def add_checkpoints(self, rows: Sequence[Row]) -> None:
        """Adds many checkpoints, as ``large_reads`` reads them. It is much faster than ``add``."""
        steps, fingerprints, new = self.steps, self.fingerprints, tuple.__new__
        for position, name, output, error, format, child, fingerprint, is_superseded, _ in rows:
            if is_superseded:
                self.superseded[position] = name
                continue
            steps[position] = name, new(Outcome, (output, error, format, child))
            if fingerprint is not None:
                fingerprints[position] = fingerprint


#: The size of a checkpoint's texts. Postgres knows it without reading them.
OUTCOME_BYTES = "(coalesce(octet_length(output), 0) + coalesce(octet_length(error), 0))"
#: About how much memory a checkpoint takes beside those.
_ROW_BYTES = 100
_MAX_MEASURED_ROWS = 2000


def unfinished_of(id: str) -> str:
    """Returns SQL for a workflow's unfinished steps, as rows for ``History.add``."""
    return f"""
        (
            SELECT DISTINCT ON (function_id) function_id, function_name, NULL, NULL, NULL, call_id,
                attempt, started_at_epoch_ms, due_at_epoch_ms, fingerprint, NULL::bool
            FROM dbos_step_attempts WHERE workflow_uuid = {id}
            ORDER BY function_id DESC, attempt DESC
        )
        UNION ALL
        -- A row with no name stands for a draft.
        SELECT function_id, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
        FROM dbos_stream_drafts d
        WHERE workflow_uuid = {id} AND discarded_at IS NULL AND NOT EXISTS (
            SELECT FROM dbos_operation_outputs
            WHERE workflow_uuid = d.workflow_uuid AND function_id = d.function_id OFFSET 0
        )
    """


_HISTORY = f"""
    SELECT function_id, function_name, output, error, serialization, child_workflow_id,
        NULL::int, NULL::bigint, NULL::bigint, fingerprint, superseded
    FROM dbos_operation_outputs WHERE workflow_uuid = id
    UNION ALL ({unfinished_of("id")})
    UNION ALL ({journal.rows_of("id")})
    OFFSET 0
"""

_READ = Statement("read_history", f"SELECT id, h.* FROM {each('ids')} id, LATERAL ({_HISTORY}) h")


def read(db: Database, ids: list[str]) -> defaultdict[str, History]:
    """Returns the whole history of each of these workflows."""
    histories: defaultdict[str, History] = defaultdict(History)
    for row in db.run(_READ, ids=ids):
        histories[row[0]].add(row[1:])
    return histories


_READ_SMALL = Statement(
    "read_small_histories",
    f"""
    SELECT id, size, h.* FROM {each("ids")} id, LATERAL (
        SELECT coalesce(sum(bytes + {_ROW_BYTES}), 0) AS size FROM (
            SELECT {OUTCOME_BYTES} AS bytes FROM dbos_operation_outputs WHERE workflow_uuid = id
            UNION ALL SELECT octet_length(entries) FROM dbos_journal WHERE workflow_uuid = id
            LIMIT {_MAX_MEASURED_ROWS}
        ) first_rows
    ) measured
    -- With OFFSET 0, the size is checked once, before anything of the history is read.
    LEFT JOIN LATERAL (SELECT * FROM ({_HISTORY}) h WHERE size <= {SMALL_BYTES} OFFSET 0) h ON true
    """,
)


def read_small(db: Database, ids: list[str]) -> defaultdict[str, History]:
    """Returns the histories that are small. Of the others, it sets only ``left_out_bytes``."""
    histories: defaultdict[str, History] = defaultdict(History)
    for row in db.run(_READ_SMALL, ids=ids):
        if row[2] is not None:
            histories[row[0]].add(row[2:])
        elif row[1] > SMALL_BYTES:
            histories[row[0]].left_out_bytes = row[1]
    return histories


_STEPS = Statement(
    "steps",
    """
    SELECT function_id, function_name, output, error, serialization, child_workflow_id,
        started_at_epoch_ms, completed_at_epoch_ms
    FROM dbos_operation_outputs WHERE workflow_uuid = %(id)s::text
    ORDER BY function_id LIMIT %(limit)s::int OFFSET %(offset)s::int
    """,
)


def steps(db: Database, id: str, page: slice) -> list[list[Any]]:
    """Returns one page of a workflow's checkpoints, in order."""
    limit = None if page.stop is None else page.stop - page.start
    return [list(row) for row in db.run(_STEPS, id=id, limit=limit, offset=page.start)]


_ANCESTOR_COMPENSATES = Statement(
    "ancestor_compensates",
    f"""
    WITH RECURSIVE line(id) AS (
        SELECT %(id)s::text COLLATE "C"
        UNION
        SELECT (SELECT parent_workflow_id FROM dbos_workflow_status WHERE workflow_uuid = line.id)
        FROM line WHERE id IS NOT NULL
    )
    SELECT true FROM line
    WHERE (SELECT {STATUS_NO_INDEX} IN {LIVE} FROM dbos_workflow_status w WHERE workflow_uuid = id)
        AND EXISTS (
            SELECT FROM dbos_operation_outputs
            WHERE workflow_uuid = id AND function_name = '{StepName.COMPENSATE}' OFFSET 0
        )
    LIMIT 1
    """,
)


def ancestor_compensates(db: Database, id: str) -> bool:
    """Returns whether this workflow or an ancestor is live and has registered a compensation."""
    return bool(db.run(_ANCESTOR_COMPENSATES, id=id))
