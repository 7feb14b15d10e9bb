"""dbos_django runs durable workflows for Django, on the Postgres that you already have.

This module exports the public API. To read the source, start with ``features.workflows`` and
``features.steps``, and follow them into ``engine``.

- ``features`` implements the public API, with one module or package for each feature.
- ``engine`` runs one workflow, and ``worker`` is the process that claims and runs many.
- ``db``, ``models`` and ``serialization`` hold the connections, the tables and the stored format.
- ``admin``, ``management``, ``inspection`` and ``observability`` are for operators.
- ``tasks``, ``interop`` and ``testing`` serve Django's tasks, DBOS's clients and your tests.
"""

from .errors import (
    BadSignature,
    CodeChanged,
    DeadlineExceeded,
    Deadlock,
    InvalidArgument,
    LimitExceeded,
    OutcomeUnknown,
    RemoteError,
    Retry,
    SelfTarget,
    SerializationError,
    SetupError,
    StepCrashed,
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
    WorkflowEnded,
    WorkflowError,
    WorkflowExists,
    WorkflowNotFound,
    WorkflowRedacted,
    WrongState,
)
from .failures import CODE_ERRORS
from .features.compensation import acompensate, compensate
from .features.continue_as_new import acontinue_as_new, continue_as_new
from .features.current import Current, current
from .features.events import aget_event, aset_event, get_event, set_event
from .features.fork.forking import afork, afork_many, fork, fork_many
from .features.fork.restart_points import LAST_FAILURE, LAST_STEP
from .features.fork.rewinding import arewind, arewind_many, rewind, rewind_many
from .features.handles import REDACTED, Handle, Progress, StepInfo, agather, gather, handle
from .features.lifecycle.amending import aset_attributes, aset_delay, set_attributes, set_delay
from .features.lifecycle.cancelling import acancel, acancel_many, cancel, cancel_many
from .features.lifecycle.deleting import adelete, adelete_many, delete, delete_many
from .features.lifecycle.resuming import aresume, aresume_many, resume, resume_many
from .features.listing import WorkflowInfo, alist_workflows, list_workflows
from .features.maps.mapping import amap, map
from .features.messages.receiving import arecv, recv
from .features.messages.sending import Message, asend, asend_many, send, send_many
from .features.messages.topics import Topic
from .features.patching import adeprecate_patch, apatch, deprecate_patch, patch
from .features.queues import run_time as queues
from .features.queues.limits import Queue
from .features.requests import ReceivedRequest, Request, aask, ask
from .features.retry.retrying import aretry, aretry_many, retry, retry_many
from .features.schedules import editing as schedules
from .features.schedules.declaring import schedule
from .features.select import aselect, message, select, timer
from .features.steps import Step, step, transaction
from .features.streams.cursor import StreamUpdate
from .features.streams.reading import (
    afollow_stream,
    aread_stream,
    aread_stream_value,
    follow_stream,
    read_stream,
    read_stream_value,
)
from .features.streams.response import StreamResponse
from .features.streams.writing import aclose_stream, awrite_stream, close_stream, write_stream
from .features.timers import (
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
from .features.workflows import AsyncWorkflow, Workflow, named, workflow
from .inspection.maps import MapProgress
from .serialization import register_type
from .status import Status

__all__ = [
    "CODE_ERRORS",
    "LAST_FAILURE",
    "LAST_STEP",
    "REDACTED",
    "AsyncWorkflow",
    "BadSignature",
    "CodeChanged",
    "Current",
    "DeadlineExceeded",
    "Deadlock",
    "Handle",
    "InvalidArgument",
    "LimitExceeded",
    "MapProgress",
    "Message",
    "OutcomeUnknown",
    "Progress",
    "Queue",
    "ReceivedRequest",
    "RemoteError",
    "Request",
    "Retry",
    "SelfTarget",
    "SerializationError",
    "SetupError",
    "Status",
    "Step",
    "StepCrashed",
    "StepInfo",
    "StepTimeout",
    "StreamAborted",
    "StreamClosed",
    "StreamResponse",
    "StreamUpdate",
    "TooManyRecoveries",
    "Topic",
    "TransactionConflict",
    "UnknownQueue",
    "UnknownSchedule",
    "UsageError",
    "WaitTimeout",
    "Workflow",
    "WorkflowCancelled",
    "WorkflowEnded",
    "WorkflowError",
    "WorkflowExists",
    "WorkflowInfo",
    "WorkflowNotFound",
    "WorkflowRedacted",
    "WrongState",
    "aask",
    "acancel",
    "acancel_many",
    "aclose_stream",
    "acompensate",
    "acontinue_as_new",
    "adelete",
    "adelete_many",
    "adeprecate_patch",
    "afollow_stream",
    "afork",
    "afork_many",
    "agather",
    "aget_event",
    "alist_workflows",
    "amap",
    "anow",
    "apatch",
    "arandom",
    "aread_stream",
    "aread_stream_value",
    "arecv",
    "aresume",
    "aresume_many",
    "aretry",
    "aretry_many",
    "arewind",
    "arewind_many",
    "aselect",
    "asend",
    "asend_many",
    "aset_attributes",
    "aset_delay",
    "aset_event",
    "ask",
    "asleep",
    "asleep_until",
    "auuid",
    "awrite_stream",
    "cancel",
    "cancel_many",
    "close_stream",
    "compensate",
    "continue_as_new",
    "current",
    "delete",
    "delete_many",
    "deprecate_patch",
    "follow_stream",
    "fork",
    "fork_many",
    "gather",
    "get_event",
    "handle",
    "list_workflows",
    "map",
    "message",
    "named",
    "now",
    "patch",
    "queues",
    "random",
    "read_stream",
    "read_stream_value",
    "recv",
    "register_type",
    "resume",
    "resume_many",
    "retry",
    "retry_many",
    "rewind",
    "rewind_many",
    "schedule",
    "schedules",
    "select",
    "send",
    "send_many",
    "set_attributes",
    "set_delay",
    "set_event",
    "sleep",
    "sleep_until",
    "step",
    "timer",
    "transaction",
    "uuid",
    "workflow",
    "write_stream",
]  # fmt: skip
