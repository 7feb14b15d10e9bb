"""The inbox's SQL, and the rule for when an assignment is open.

Whatever stops a workflow, such as a cancel, a deadline or a rewind, knows nothing of the inbox. So
being open is not just a stored state. It is worked out from the engine's own tables each time, by
``is_awaited``, and so cannot be out of date.

| Stored state | Means                                                                        |
|--------------|------------------------------------------------------------------------------|
| ``open``     | It is open if its workflow still waits for it and its timeout has not passed |
| ``dormant``  | Its workflow was seen not to wait for it. A resume or a retry may reopen it  |
| the others   | It is closed for good                                                        |

Locks are taken in the engine's order: the workflow's row, and then the assignment's. Answering,
timing out and reassigning all lock the assignment, so they happen one after the other.
"""

from enum import StrEnum

from .. import serialization
from ..arguments import new_id
from ..conf import config
from ..db.statements import LIVE, STATUS_NO_INDEX, Database, Statement
from ..features.messages.sending import Message, send_through
from ..features.start import inserts
from ..status import DEFAULT_QUEUE, Reason, StepName

MAIL_WORKFLOW = "dbos.inbox.mail"
_TOPIC = "dbos.inbox."


class State(StrEnum):
    """The stored state of an assignment."""

    OPEN = "open"
    DORMANT = "dormant"
    ANSWERED = "answered"
    TIMED_OUT = "timed_out"
    #: Its workflow has run the same step id again, and made a new assignment there.
    REPLACED = "replaced"


def topic(step: int) -> str:
    """Returns the topic of the messages that tell a waiting call to look at its assignment."""
    return f"{_TOPIC}{step}"


def is_awaited(workflow: str, step: str) -> str:
    """Returns the SQL condition that a workflow is waiting in ``assign`` at a step id."""
    return f"""EXISTS (
        SELECT FROM dbos_workflow_status w
        WHERE w.workflow_uuid = {workflow} AND {STATUS_NO_INDEX} IN {LIVE}
            AND (w.workflow_deadline_epoch_ms <= (SELECT dbos_now())) IS NOT TRUE
            /* A rewind, a retry and continue_as_new delete this record of the call. */
            AND EXISTS (
                SELECT FROM dbos_step_attempts
                WHERE workflow_uuid = w.workflow_uuid AND function_id = {step} AND attempt = 0
                    AND function_name = '{StepName.ASSIGN}' OFFSET 0
            )
            /* A deploy may have put another call at this step id. */
            AND NOT EXISTS (
                SELECT FROM dbos_operation_outputs
                WHERE workflow_uuid = w.workflow_uuid AND function_id = {step} OFFSET 0
            )
            /* An async body may have moved on, and be waiting for something else. */
            AND (w.reason IS DISTINCT FROM '{Reason.WAITING}' OR EXISTS (
                SELECT FROM dbos_waiters
                WHERE workflow_uuid = w.workflow_uuid AND key = '{_TOPIC}' || {step} OFFSET 0
            ))
        OFFSET 0
    )"""


def wake(db: Database, calls: list[tuple[str, int]]) -> None:
    """Makes waiting calls, each a workflow's id and a step id, look at their assignments."""
    send_through(db, [Message(workflow, None, topic(step)) for workflow, step in calls])


ADD_FOLDER = Statement(
    "inbox_add_folder",
    """
    INSERT INTO dbos_inbox_folders (assignment_id, workflow_uuid, name, files)
    VALUES (%(id)s::uuid, %(workflow)s::text, replace(gen_random_uuid()::text, '-', ''), '[]')
    """,
)

_ORIGIN = Statement(
    "inbox_origin",
    "SELECT subjects::text, context FROM dbos_workflow_status WHERE workflow_uuid = %(id)s::text",
)


def start_mail(db: Database, id: str, workflow: str, kind: str, keys: list[str]) -> None:
    """Queues the mails to these assignees, as a workflow of their own that nothing waits for.

    It has the subjects of the assignment's workflow, so that erasing one of them covers it.
    """
    [(subjects, context)] = db.run(_ORIGIN, id=workflow)
    shared = inserts.SharedFields(
        name=MAIL_WORKFLOW,
        queue=DEFAULT_QUEUE,
        app_name=config().app_name,
        subjects=subjects,
        context=context,
    )
    text, format = serialization.dump_arguments((id, kind, keys), {})
    inserts.insert(db, shared, [{"id": new_id(), "inputs": text, "format": format}])
