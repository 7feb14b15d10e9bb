"""Durable workflows for Django, on the Postgres that you already have."""

from .calls import queues, schedules
from .calls.current import Current, current
from .calls.flow import (
    acompensate,
    acontinue_as_new,
    adeprecate_patch,
    apatch,
    compensate,
    continue_as_new,
    deprecate_patch,
    patch,
)
from .calls.handles import Handle, Progress, StepInfo, agather, gather, handle
from .calls.limits import Queue
from .calls.listing import WorkflowInfo, alist_workflows, list_workflows
from .calls.management import (
    acancel,
    acancel_many,
    adelete,
    adelete_many,
    aresume,
    aresume_many,
    aset_attributes,
    aset_delay,
    cancel,
    cancel_many,
    delete,
    delete_many,
    resume,
    resume_many,
    set_attributes,
    set_delay,
)
from .calls.messages import Message, Topic, arecv, asend, asend_many, recv, send, send_many
from .calls.plans import schedule
from .calls.published import (
    aclose_stream,
    aget_event,
    aread_stream,
    aread_stream_value,
    aset_event,
    awrite_stream,
    close_stream,
    get_event,
    read_stream,
    read_stream_value,
    set_event,
    write_stream,
)
from .calls.races import aselect, message, select, timer
from .calls.reruns import (
    LAST_FAILURE,
    LAST_STEP,
    afork,
    afork_many,
    arewind,
    arewind_many,
    fork,
    fork_many,
    rewind,
    rewind_many,
)
from .calls.retrying import aretry, aretry_many, retry, retry_many
from .calls.steps import Step, step, transaction
from .calls.timers import (
    anow,
    arandom,
    asleep,
    asleep_until,
    auuid,
    now,
    random,
    sleep,
    sleep_until,
    uuid,
)
from .calls.workflows import AsyncWorkflow, Workflow, named, workflow
from .errors import (
    BadSignature,
    CodeChanged,
    DeadlineExceeded,
    InvalidArgument,
    LimitExceeded,
    OutcomeUnknown,
    RemoteError,
    SelfTarget,
    SerializationError,
    SetupError,
    StepTimeout,
    StreamAborted,
    StreamClosed,
    TooManyRecoveries,
    TransactionConflict,
    UnknownQueue,
    UnknownSchedule,
    UsageError,
    WaitTimeout,
    WorkflowCancelled,
    WorkflowError,
    WorkflowExists,
    WorkflowNotFound,
    WrongState,
)
from .failures import CODE_ERRORS
from .serialization import register_type
from .status import Status

__all__ = [
    "CODE_ERRORS",
    "LAST_FAILURE", "LAST_STEP", "AsyncWorkflow", "BadSignature", "CodeChanged", "Current",
    "DeadlineExceeded", "Handle", "InvalidArgument", "LimitExceeded", "Message", "OutcomeUnknown",
    "Progress", "Queue", "RemoteError", "SelfTarget", "SerializationError", "SetupError", "Status",
    "Step", "StepInfo", "StepTimeout", "StreamAborted", "StreamClosed", "TooManyRecoveries",
    "Topic", "TransactionConflict", "UnknownQueue", "UnknownSchedule", "UsageError", "WaitTimeout",
    "Workflow", "WorkflowCancelled", "WorkflowError", "WorkflowExists", "WorkflowInfo",
    "WorkflowNotFound", "WrongState", "acancel", "acancel_many", "aclose_stream", "acompensate",
    "acontinue_as_new", "adelete", "adelete_many", "adeprecate_patch", "afork", "afork_many",
    "agather", "aget_event", "alist_workflows", "anow", "apatch", "arandom", "aread_stream",
    "aread_stream_value", "arecv", "aresume", "aresume_many", "aretry", "aretry_many", "arewind",
    "arewind_many", "aselect", "asend", "asend_many", "aset_attributes", "aset_delay", "aset_event",
    "asleep", "asleep_until", "auuid", "awrite_stream", "cancel", "cancel_many", "close_stream",
    "compensate", "continue_as_new", "current", "delete", "delete_many", "deprecate_patch", "fork",
    "fork_many", "gather", "get_event", "handle", "list_workflows", "message", "named", "now",
    "patch", "queues", "random", "read_stream", "read_stream_value", "recv", "register_type",
    "resume", "resume_many", "retry", "retry_many", "rewind", "rewind_many", "schedule",
    "schedules", "select", "send", "send_many", "set_attributes", "set_delay", "set_event", "sleep",
    "sleep_until", "step", "timer", "transaction", "uuid", "workflow", "write_stream",
]  # fmt: skip
