"""The words that a workflow's row uses for where it stands."""

from enum import StrEnum


class Status(StrEnum):
    """DBOS's status words. Its clients take any other word for ended, so there are no more."""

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


LIVE = (Status.ENQUEUED, Status.DELAYED, Status.PENDING, Status.SUSPENDED)
ENDED = tuple(status for status in Status if status.ended)


class Reason(StrEnum):
    """What a status word leaves unsaid."""

    #: SUSPENDED in a wait; ``detail`` says for what.
    WAITING = "waiting"
    #: SUSPENDED with no wake time, because the code no longer fits the history.
    BLOCKED = "blocked"
    #: SUSPENDED for a moment, because the worker that claimed it left it for another.
    PASSED_ON = "passed_on"
    #: A DELAYED undo workflow, held back until the cancelled run's step has returned.
    SETTLING = "settling"
    #: CANCELLED by its timeout.
    DEADLINE = "deadline"


DEFAULT_QUEUE = "default"
#: Where stock DBOS clients put work that has no queue. Whoever serves the default queue serves it.
INTERNAL_QUEUE = "_dbos_internal_queue"
#: The built-in workflow that runs compensations.
UNDO_WORKFLOW = "dbos.undo"


class StepName(StrEnum):
    """The names under which the engine's own operations are recorded. Most are DBOS's."""

    RESULT = "DBOS.getResult"
    STATUS = "DBOS.getStatus"
    SLEEP = "DBOS.sleep"
    SEND = "DBOS.send"
    SEND_MANY = "DBOS.send_bulk"
    RECV = "DBOS.recv"
    SET_EVENT = "DBOS.setEvent"
    GET_EVENT = "DBOS.getEvent"
    WRITE_STREAM = "DBOS.writeStream"
    CLOSE_STREAM = "DBOS.closeStream"
    READ_STREAM = "DBOS.readStream"
    SELECT = "DBOS.waitFirst"
    PATCH = "DBOS.patch-"
    CANCEL = "DBOS.cancelWorkflow"
    RESUME = "DBOS.resumeWorkflow"
    RETRY = "DBOS.retryWorkflow"
    FORK = "DBOS.forkWorkflow"
    REWIND = "DBOS.rewindWorkflow"
    DELETE = "DBOS.deleteWorkflow"
    SET_DELAY = "DBOS.setWorkflowDelay"
    SET_ATTRIBUTES = "DBOS.updateWorkflowAttributes"
    LIST_WORKFLOWS = "DBOS.listWorkflows"
    LIST_STEPS = "DBOS.listWorkflowSteps"
    COMPENSATE = "DBOS.compensate"
    NOW = "DBOS.now"
    RANDOM = "DBOS.random"
    UUID = "DBOS.uuid"
    WHY = "DBOS.why"
    PROGRESS = "DBOS.getProgress"
    QUEUES = "DBOS.manageQueues"
    SCHEDULES = "DBOS.manageSchedules"


NO_TOPIC = "__null__topic__"
