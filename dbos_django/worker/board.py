"""The board is a piece of memory that a worker's supervisor and executors share.

Each field is one machine word with one writer, so it needs no lock. That matters because any of the
processes can be killed at any moment, or have its GIL held. Times are on the monotonic clock, which
all the processes of a machine share.
"""

import ctypes
import math
import mmap
import threading
import time
from typing import Any, Literal, TypeVar

_C_TYPES: dict[type, Any] = {float: ctypes.c_double, int: ctypes.c_int64, bool: ctypes.c_bool}
_barrier = threading.Lock()

S = TypeVar("S", bound=ctypes.Structure)


def _shared(cls: type[S]) -> type[S]:
    cls._fields_ = [(name, _C_TYPES[kind]) for name, kind in cls.__annotations__.items()]
    return cls


@_shared
class WorkerState(ctypes.Structure):
    """The numbers that the supervisor writes for all its executors."""

    #: After this, other workers may have taken over, so nothing new may start.
    lease_until: float
    #: When running steps are given up at a stop, or infinity. An executor may lower it too.
    stop_by: float
    #: How often the worker has been declared dead, and how often it has lost its connection.
    deaths: int
    reconnects: int
    #: When something last happened that may have put work on a queue, for ``--burst``.
    busy_at: float
    #: The server could spare a connection beyond the budget.
    has_spare_connections: bool
    #: How many executors there are in all, how many claim any work, and how many are solo.
    executors: int
    serving: int
    solos: int


@_shared
class ExecutorState(ctypes.Structure):
    """One executor's numbers. The supervisor writes the first five, and the executor the rest."""

    #: It runs one workflow at a time, and only those that have crashed.
    is_solo: bool
    #: It is to claim no more, finish its running steps and exit. It may set this itself too.
    must_retire: bool
    connection_limit: int
    #: Whether it is kept on one core, and on which. See ``pinning``.
    is_pinned: bool
    core: int

    #: Grows while its main thread can run.
    ticks: int
    running: int
    threads: int
    connections: int
    #: How long a loop of its has hung, or every one of its threads has been stuck.
    stalled_ms: int
    #: When the earliest timeout of its steps passes, or infinity.
    next_timeout: float
    #: It keeps a core busy, and there is more work waiting.
    is_saturated: bool
    #: When it last used a good part of a core, with more work waiting.
    loaded_at: float
    #: Something has been blocking its event loop.
    is_blocked: bool
    #: How many of its attempts have been abandoned, and still run.
    abandoned: int
    #: It has threads that will not return.
    wants_replacing: bool
    #: How many workflows it has released because they need a solo executor.
    suspects: int
    #: It is solo, and its latest workflow is having its last allowed recovery.
    is_on_trial: bool
    #: Its share of ``--concurrency`` and ``--async-concurrency``. See ``Board.reserve``.
    thread_places: int
    async_places: int


class Board:
    """The shared memory: a ``WorkerState``, and a slot with an ``ExecutorState`` per executor."""

    def __init__(self, slots: int) -> None:
        header, each = ctypes.sizeof(WorkerState), ctypes.sizeof(ExecutorState)
        memory = mmap.mmap(-1, header + slots * each)
        self.worker = WorkerState.from_buffer(memory)
        self.worker.stop_by = math.inf
        self.slots = [ExecutorState.from_buffer(memory, header + n * each) for n in range(slots)]

    @property
    def is_stopping(self) -> bool:
        return self.worker.stop_by < math.inf

    def stop(self, grace: float) -> None:
        """Asks the whole worker to stop. A signal handler can call it."""
        self.worker.stop_by = min(self.worker.stop_by, time.monotonic() + grace)

    def clear(self, slot: ExecutorState) -> None:
        ctypes.memset(ctypes.addressof(slot), 0, ctypes.sizeof(slot))
        slot.next_timeout = math.inf

    def reserve(
        self,
        slot: ExecutorState,
        places: Literal["thread_places", "async_places"],
        *,
        cap: int,
        in_use: int,
    ) -> int:
        """Returns how many places an executor may fill, out of a cap on the whole worker.

        It announces what it wants before it reads what the others have. So of two executors that
        ask at once, at least one sees the other, and together they never pass the cap.
        """
        worker, held = self.worker, getattr(slot, places)
        if slot.is_solo:
            wanted = 1
        elif slot.must_retire:
            wanted = min(held, in_use)
        else:
            wanted = math.ceil(max(cap - worker.solos, 0) / max(worker.serving, 1))
        if wanted > held:
            setattr(slot, places, wanted)
            with _barrier:  # A lock is a memory barrier between that write and these reads.
                others = sum(getattr(other, places) for other in self.slots) - wanted
            wanted = max(held, min(wanted, cap - others))
        setattr(slot, places, max(wanted, min(in_use, held)))
        return wanted
