"""Defines the fixed strings that the tables store, such as statuses and built-in step names."""

from enum import StrEnum


class Status(StrEnum):
    """The status of a workflow.

    The values are those of DBOS Transact. Its clients treat any other value as "ended", so we add
    none, and put further detail in ``Reason``.
    """

    ENQUEUED = "ENQUEUED"
    DELAYED = "DELAYED"
    PENDING = "PENDING"
    SUSPENDED = "SUSPENDED"
    SUCCESS = "SUCCESS"
    ERROR = "ERROR"
    CANCELLED = "CANCELLED"
    MAX_RECOVERY_ATTEMPTS_EXCEEDED = "MAX_RECOVERY_ATTEMPTS_EXCEEDED"

    @property
    def ended(self) -> bool:
        return self not in LIVE


#: A workflow is live until it has ended.
LIVE = (Status.ENQUEUED, Status.DELAYED, Status.PENDING, Status.SUSPENDED)
ENDED = tuple(status for status in Status if status.ended)
#: A workflow has failed if it raised an exception, or was stopped after repeated crashes.
FAILED = (Status.ERROR, Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED)


class Reason(StrEnum):
    """The detail that distinguishes workflows with the same status, kept in ``reason``."""

    #: It is SUSPENDED in a wait. Its cause says what it waits for.
    WAITING = "waiting"
    #: It is SUSPENDED until the code changes, because the current code cannot continue it.
    BLOCKED = "blocked"
    #: It is SUSPENDED for a moment, because a worker has released it to be claimed again. This
    #: stored value and the next differ from their names, because existing rows have them.
    RELEASED = "passed_on"
    #: It is an undo workflow, and is DELAYED until the cancelled workflow's running step has
    #: returned.
    AWAITING_STEP = "settling"
    #: It was CANCELLED because its timeout passed.
    DEADLINE = "deadline"
    #: It is an item of a map, and is DELAYED until fewer of the map's items are in progress.
    AWAITING_TURN = "awaiting_turn"
    #: It is a queued step or an item of a map, CANCELLED because its parent stopped waiting.
    WITHDRAWN = "withdrawn"


class RequestState(StrEnum):
    """How far a request has got, kept in the ``request_state`` of its message."""

    #: Its caller is waiting, and the workflow may take it.
    OPEN = "open"
    #: The workflow did not take it in time, and never will.
    WITHDRAWN = "withdrawn"
    TAKEN = "taken"
    REPLIED = "replied"
    REJECTED = "rejected"
    #: Its answer has been dropped, and only its idempotency key is left.
    FORGOTTEN = "forgotten"


#: The reasons that take the place of the status in the index of the children that do a call's work.
CALL_REASONS = (Reason.AWAITING_TURN, Reason.BLOCKED, Reason.DEADLINE, Reason.WITHDRAWN)

#: The optional app with which workflows assign forms to people.
INBOX_APP = "dbos_django.inbox"

DEFAULT_QUEUE = "default"
#: DBOS's own clients put workflows here when they name no queue.
INTERNAL_QUEUE = "_dbos_internal_queue"
#: ``exclusive`` workflows are on this queue, with their model instance as the partition.
EXCLUSIVE_QUEUE = "dbos.exclusive"
#: Workers that serve the default queue serve these too.
SERVED_WITH_DEFAULT = (INTERNAL_QUEUE, EXCLUSIVE_QUEUE)
#: The built-in workflow that holds an ended workflow's lock while its step is still running.
UNLOCK_WORKFLOW = "dbos.unlock"
#: The name of each built-in workflow begins with this.
BUILT_IN_WORKFLOW = "dbos."
#: The built-in workflow that runs compensations.
UNDO_WORKFLOW = "dbos.undo"
#: The name of each built-in call's checkpoint begins with this.
BUILT_IN = "DBOS."


class StepName(StrEnum):
    """The names under which built-in calls are checkpointed. Most are the same as in DBOS."""

    RESULT = "DBOS.getResult"
    STATUS = "DBOS.getStatus"
    SLEEP = "DBOS.sleep"
    SEND = "DBOS.send"
    SEND_MANY = "DBOS.send_bulk"
    RECV = "DBOS.recv"
    ASK = "DBOS.ask"
    ASSIGN = "DBOS.assign"
    REPLY = "DBOS.reply"
    REJECT = "DBOS.reject"
    SET_EVENT = "DBOS.setEvent"
    GET_EVENT = "DBOS.getEvent"
    WRITE_STREAM = "DBOS.writeStream"
    CLOSE_STREAM = "DBOS.closeStream"
    READ_STREAM = "DBOS.readStream"
    READ_HISTORY = "DBOS.readHistory"
    SELECT = "DBOS.waitFirst"
    PATCH = "DBOS.patch-"
    CANCEL = "DBOS.cancelWorkflow"
    RESUME = "DBOS.resumeWorkflow"
    RETRY = "DBOS.retryWorkflow"
    FORK = "DBOS.forkWorkflow"
    REWIND = "DBOS.rewindWorkflow"
    DELETE = "DBOS.deleteWorkflow"
    REDACT = "DBOS.redactWorkflow"
    SET_DELAY = "DBOS.setWorkflowDelay"
    SET_ATTRIBUTES = "DBOS.updateWorkflowAttributes"
    LIST_WORKFLOWS = "DBOS.listWorkflows"
    LIST_STEPS = "DBOS.listWorkflowSteps"
    COMPENSATE = "DBOS.compensate"
    MAP = "DBOS.map"
    NOW = "DBOS.now"
    RANDOM = "DBOS.random"
    UUID = "DBOS.uuid"
    WHY = "DBOS.why"
    PROGRESS = "DBOS.getProgress"
    QUEUES = "DBOS.manageQueues"
    SCHEDULES = "DBOS.manageSchedules"


#: The topic that is stored for a message that was sent without one, as in DBOS.
NO_TOPIC = "__null__topic__"
