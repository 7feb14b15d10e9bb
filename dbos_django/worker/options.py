"""The options of ``runworkflows``, as the worker uses them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ..engine.host import ErrorTracker
from . import machine


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """A limit that is None is left to the worker, which follows the work and the machine."""

    #: None serves every queue.
    queues: list[str] | None = None
    #: How many threads, and how many async workflows, the whole worker may run at once.
    concurrency: int | None = None
    async_concurrency: int | None = None
    #: How many executors may claim work at once.
    processes: int = field(default_factory=machine.usable_cores)
    #: An executor that grows past this many bytes is replaced.
    max_memory: int | None = None
    #: How many seconds running steps get to finish at a stop.
    grace: float = 25
    burst: bool = False
    tracker: ErrorTracker | None = None
    #: Called in each executor as it starts, and as it ends unless it is killed.
    on_executor_start: list[Callable[[], object]] = field(default_factory=list)
    on_executor_exit: list[Callable[[], object]] = field(default_factory=list)
    #: A thread of the supervisor holds this while it does something that a fork must not copy.
    no_fork: threading.Lock = field(default_factory=threading.Lock)
    #: An executor may end by raising ``SystemExit``, which runs the project's exit handlers. That
    #: is wrong under ``call_command``, where it would go on to run the caller's code.
    owns_process: bool = False
