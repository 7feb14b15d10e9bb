"""Reads the arguments and the history that a claim has left out because they are large.

A worker claims hundreds of workflows at once, so a claim brings only small values. A run reads the
rest itself. If that exhausts the memory, the claim has committed, and the crash is counted.
"""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext

from ..db.statements import Database, Row, Statement, each
from . import error_results, histories, journal
from .durable_call import DurableCall
from .outcomes import Outcomes
from .run import WorkflowRun
from .run_results import Interrupt
from .run_transactions import look_up

#: A piece of a history has this many bytes of outcomes, or a single one that is larger.
_PIECE_BYTES = 2**20
#: The list of a history's checkpoints is read in pages, and brings the tiniest outcomes along.
_PAGE_ROWS = 10_000
_TINY_BYTES = 200

# Once a run has lost its workflow, a rewind may have put other values in the same places.
_IS_OWNED = """
    (SELECT owner_xid FROM dbos_workflow_status WHERE workflow_uuid = %(id)s::text)
        = %(owner)s::text
"""

_INPUTS = Statement(
    "read_inputs",
    f"SELECT inputs FROM dbos_workflow_input WHERE workflow_uuid = %(id)s::text AND {_IS_OWNED}",
)

# In place of a text that is left out, this has an empty one, so an error still shows as an error.
_PAGE = Statement(
    "read_history_page",
    f"""
    SELECT function_id, function_name,
        CASE WHEN size <= {_TINY_BYTES} THEN output WHEN output IS NOT NULL THEN '' END,
        CASE WHEN size <= {_TINY_BYTES} THEN error WHEN error IS NOT NULL THEN '' END,
        serialization, child_workflow_id, fingerprint, superseded,
        CASE WHEN size > {_TINY_BYTES} THEN size END
    FROM dbos_operation_outputs, LATERAL (SELECT {histories.OUTCOME_BYTES} AS size) measured
    WHERE workflow_uuid = %(id)s::text AND function_id > %(after)s::int
    ORDER BY function_id LIMIT {_PAGE_ROWS}
    """,
)

_UNFINISHED = Statement(
    "read_unfinished",
    f"({histories.unfinished_of('%(id)s::text')}) UNION ALL ({journal.rows_of('%(id)s::text')})",
)
_CHECK_OWNED = Statement("check_owned", f"SELECT true WHERE {_IS_OWNED}")

_PIECE = Statement(
    "read_history_piece",
    f"""
    SELECT found.* FROM {each("steps")} step, LATERAL (
        SELECT function_id, output, error FROM dbos_operation_outputs
        WHERE workflow_uuid = %(id)s::text AND function_id = step::int OFFSET 0
    ) found
    WHERE {_IS_OWNED}
    """,
)


async def read_left_out(run: WorkflowRun) -> None:
    """Completes a run's claim. It raises ``Interrupt`` if the run ends meanwhile."""
    call = DurableCall.for_engine(run)
    if run.history.left_out_bytes:
        await _list_checkpoints(call)
    if run.claim.left_out_bytes:
        run.claim.inputs = (await _read_owned(call, _INPUTS))[0][0]


async def _list_checkpoints(call: DurableCall) -> None:
    """Reads a history without its outcomes, which the replay reads as it reaches them."""
    run, history = call.body, histories.History()
    sizes: dict[int, int] = {}
    after: int | None = -1
    while after is not None:
        page = await _read(call, _PAGE, after=after)
        history.add_checkpoints(page)
        sizes |= {row[0]: row[-1] for row in page if row[-1] and row[0] in history.steps}
        after = page[-1][0] if len(page) == _PAGE_ROWS else None
    for unfinished in await _read(call, _UNFINISHED):
        history.add(unfinished)
    await _read_owned(call, _CHECK_OWNED)
    run.use_history(history)
    run.fill_outcomes = _OutcomeReader(run, sizes).fill if sizes else None


class _OutcomeReader:
    """A reader of a history's outcomes, which keeps one piece of them in memory at a time."""

    def __init__(self, run: WorkflowRun, sizes: dict[int, int]) -> None:
        #: The size of each outcome that was left out, by step id.
        self._sizes = sizes
        self._last = run.furthest_recorded
        self._piece: dict[int, tuple[str | None, str | None]] = {}
        # Calls that are gathered would otherwise each read a piece.
        self._lock: AbstractAsyncContextManager[object] = (
            asyncio.Lock() if run.definition.is_async else nullcontext()
        )

    async def fill(self, call: DurableCall, outcomes: Outcomes) -> None:
        """Completes the outcomes that a call has taken from the history."""
        for offset, outcome in outcomes.items():
            if (position := call.id + offset) in self._sizes:
                async with self._lock:
                    if position not in self._piece:
                        await self._read_piece(call, position)
                    output, error = self._piece.pop(position)
                outcomes[offset] = outcome._replace(output=output, error=error)
                del self._sizes[position]

    async def _read_piece(self, call: DurableCall, first: int) -> None:
        wanted: list[int] = []
        total = 0
        for position in range(first, min(first + _PAGE_ROWS, self._last + 1)):
            if size := self._sizes.get(position):
                if wanted and total + size > _PIECE_BYTES:
                    break
                wanted.append(position)
                total += size
        self._piece = {}
        rows = await _read(call, _PIECE, steps=wanted)
        if len(rows) < len(wanted):
            raise call.body.lose()
        self._piece = {position: (output, error) for position, output, error in rows}


async def _read_owned(call: DurableCall, statement: Statement) -> list[Row]:
    if not (rows := await _read(call, statement)):
        raise call.body.lose()
    return rows


async def _read(call: DurableCall, statement: Statement, **parameters: object) -> list[Row]:
    run = call.body
    if run.result is not None:
        raise Interrupt

    def query(db: Database) -> list[Row]:
        return db.run(statement, id=run.id, owner=run.claim.owner, **parameters)

    try:
        return await look_up(call, query)
    except Exception as error:  # The body would take it for the error of the call that it replays.
        raise run.halt(error_results.for_outage(run, error)) from error
