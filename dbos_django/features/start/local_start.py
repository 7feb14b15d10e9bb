"""Creates a called child already claimed by its parent's process, and waits for it in memory.

``engine/local_children.py`` describes the whole path of such a child.
"""

from functools import cache

from ...conf import config
from ...db.statements import Database, Statement
from ...engine import checkpoints, definitions, local_children
from ...engine.checkpoints import CallCheckpoint
from ...engine.claim import SMALL_BYTES, Claim
from ...engine.definitions import WorkflowDefinition
from ...engine.durable_call import DurableCall
from ...engine.local_children import ChildPlace
from ...engine.outcomes import Outcome, Outcomes
from ...engine.run_results import Released
from ..queues.claims import claim_columns
from ..queues.waiting_work import WAITING
from ..results import Results
from . import inserts
from .inserts import NewWorkflow, SharedFields

# The child must overtake nobody, and only a worker's poller counts against limits.
_QUEUE_IS_FREE = f"""
    NOT EXISTS (
        SELECT FROM dbos_queues WHERE name = %(queue)s::text
            AND (paused OR jsonb_strip_nulls(coalesce(declared, '{{}}') || overrides) <> '{{}}')
    )
    AND (
        SELECT queue_name FROM dbos_workflow_status
        WHERE {WAITING} AND queue_name >= %(queue)s::text AND queue_name <= %(queue)s::text
        ORDER BY queue_name DESC LIMIT 1
    ) IS NULL
"""


@cache
def _start_claimed(fields: tuple[str, ...]) -> Statement:
    """Returns a statement that leaves the row as a start and then a claim would have left it."""
    deadline = "%(deadline)s::bigint" if "deadline" in fields else "NULL::bigint"
    timeout = "%(timeout_ms)s::bigint" if "timeout_ms" in fields else "NULL::bigint"
    claimed = {
        "status": "'PENDING'",
        "owner_xid": "%(child_owner)s::text",
        "executor_id": "%(worker)s::text",
        "claims": "1",
        "started_at_epoch_ms": "(SELECT dbos_now())",
        "workflow_deadline_epoch_ms": f"least({deadline}, dbos_now() + {timeout})",
        "application_version": "%(version)s::text",
    }
    return inserts.child_statement(
        "start_local_child",
        fields,
        columns=claimed,
        condition=_QUEUE_IS_FREE,
        returning=claim_columns(fresh="true", inputs="NULL", left_out_bytes="0"),
    )


class LocalStart:
    """One attempt to run a called child in this process. It must be closed when the call ends."""

    #: These are set once the child has been created with a claim.
    claim: Claim | None = None
    place: ChildPlace | None = None
    has_saved_ending = False

    def __init__(self, call: DurableCall) -> None:
        self._run = call.body

    def insert(
        self,
        db: Database,
        definition: WorkflowDefinition,
        shared: SharedFields,
        new: NewWorkflow,
        call_checkpoint: CallCheckpoint,
    ) -> bool:
        """Creates the child and its parent's checkpoint, unless the child has to be queued."""
        host = self._run.host
        is_delayed = shared.delay_ms is not None or shared.delay_until is not None
        # Large arguments count against the byte budget, which only the poller manages.
        if is_delayed or definitions.queues.get(shared.queue) or len(new["inputs"]) > SMALL_BYTES:
            return False
        self.place = self.place or host.place_for_child(self._run, definition, shared.queue)
        if self.place is None:
            return False
        fields, values = inserts.child_values(shared, new)
        rows = db.run(
            _start_claimed(fields),
            **(values | call_checkpoint),
            child_owner=self.place.owner,
            worker=host.id,
            version=config().app_version,
        )
        if rows:
            self.claim = Claim(*rows[0])
            self.claim.inputs = new["inputs"]
            # The poller must learn of a deadline that it does not know from the parent.
            db.effects.new_work |= self.claim.deadline not in (None, self._run.claim.deadline)
        else:
            self.close()
        return bool(rows)

    def close(self) -> None:
        place, self.place = self.place, None
        if place is not None:
            place.close(has_saved_ending=self.has_saved_ending)


class LocalResult(Results):
    """A wait for a local child. It starts the child, and asks the database only if it has to."""

    def __init__(
        self, local: LocalStart, call: DurableCall, ids: list[str], **options: bool
    ) -> None:
        super().__init__(call, ids, **options)
        assert local.claim is not None
        self._local, self._claim = local, local.claim
        self._wake_event = self.wake_event = call.wake_event()

    async def probe_in_memory(self) -> Outcomes | None:
        call, local, run = self._call, self._local, self._call.body
        if local.place is None:
            return None
        if not self.has_waited:
            local.place.start(self._claim, self._wake_event)
            return {}
        ending = local.place.take_ending()
        if ending is None or not run.may_work():
            local.close()
            return None
        outcome = Outcome(ending["output"], None, ending["format"], ending["id"])
        row = checkpoints.checkpoint(
            call.id, self.name, outcome, self.began, run.now(), call.fingerprint()
        )
        row |= {"child_owner": ending["owner"], "child_after": ending["after"]}
        write = local_children.write_results, run.with_owner(row)
        host = run.host
        local.has_saved_ending = await host.asave(*write) if call.is_async else host.save(*write)
        if local.has_saved_ending:
            return {0: outcome}
        if "may_be_written" in row:  # Only a replay can tell whether the checkpoint exists.
            raise run.halt(Released())
        # Often the body's own other calls have the row locked. Ending the run for that would stop
        # all its tasks until their steps have returned.
        local.close()
        return None
