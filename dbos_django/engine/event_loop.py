"""Provides the event loop on which async workflows and async steps run.

For a step, and for the engine's own work, it is an ordinary event loop. What a body asks of it goes
to that body's scheduler, or is refused if it is I/O. A context variable tells the two apart, and
asyncio passes the right context along with every callback.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextvars import Context
from typing import Any, TypeVar

from ..errors import UsageError
from . import async_generators
from .body_tasks import BodyTask
from .pending_calls import current_body
from .scope import RunningStep, current

T = TypeVar("T")

_Base = asyncio.SelectorEventLoop

_IO_METHODS = """
    add_reader add_signal_handler add_writer connect_accepted_socket connect_read_pipe
    connect_write_pipe create_connection create_datagram_endpoint create_server
    create_unix_connection create_unix_server getaddrinfo getnameinfo sendfile sock_accept
    sock_connect sock_recv sock_recv_into sock_recvfrom sock_recvfrom_into sock_sendall
    sock_sendfile sock_sendto start_tls subprocess_exec subprocess_shell
"""


def _refuse_in_body(what: str, fix: str) -> None:
    if (body := current_body.get()) is not None:
        raise UsageError(
            f"The body of {body.run.claim.name} {what}. Every replay would repeat that, and could "
            f"get another answer. {fix} into a @dbos.step function, and await the step."
        )


def _only_outside_bodies(name: str) -> Callable[..., Any]:
    method = getattr(_Base, name)

    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_in_body(f"does I/O (the event loop's {name})", "Move it")
        return method(self, *args, **kwargs)

    return guarded


class LoopExecutor(ThreadPoolExecutor):
    """An executor for a library that sends every sync function to a thread, even in a body.

    On this loop it decides for itself how a function runs. On any other it is a thread pool.
    """

    def start(self, fn: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        raise NotImplementedError


class WorkflowLoop(_Base):
    """The event loop of a process that runs workflows."""

    def __init__(self) -> None:
        super().__init__()
        self.call_soon(async_generators.install_hooks)  # Before the first task.

    def run_forever(self) -> None:
        self.call_soon(async_generators.install_hooks)  # Each call replaces the hooks.
        super().run_forever()

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        body = current_body.get() if context is None else context.get(current_body)
        if body is None:
            return _Base.call_soon(self, callback, *args, context=context)
        return body.scheduled().call_soon(callback, args, context)

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        body = current_body.get() if context is None else context.get(current_body)
        if body is None:
            return _Base.call_soon_threadsafe(self, callback, *args, context=context)
        if threading.get_ident() == body.run.thread:
            return self.call_soon(callback, *args, context=context)
        # It reaches the body outside any turn, which the scheduler refuses.
        return _Base.call_soon_threadsafe(
            self, lambda: body.scheduled().woken_from_outside(), context=Context()
        )

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        if (body := current_body.get()) is None:
            return _Base.call_at(self, when, callback, *args, context=context)
        return body.scheduled().call_at(when, callback, args, context)

    def time(self) -> float:
        body = current_body.get()
        return _Base.time(self) if body is None else float(body.scheduled().time())

    def create_future(self) -> Any:
        body = current_body.get()
        return asyncio.Future(loop=self) if body is None else body.scheduled().create_future()

    def create_task(self, coro: Any, **options: Any) -> Any:
        if (body := current_body.get()) is not None:
            context = options.get("context")
            if context is not None and context.get(current_body) is not body:
                context.run(current.set, body.run)
                context.run(current_body.set, body)
            return body.scheduled().create_task(coro, options.get("name"), context)
        if (scope := current.get()) is None:  # It may be about to run a body.
            return BodyTask(coro, loop=self, **options)
        task = super().create_task(coro, **options)
        if isinstance(scope, RunningStep) and scope.tasks is not None:
            scope.tasks.add(task)
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        """Records the threads that an async step uses, since cancelling it does not stop them."""
        if isinstance(executor, LoopExecutor):
            return executor.start(func, *args)
        _refuse_in_body(
            "runs code on a thread, as to_thread(), sync_to_async() and the async ORM do",
            "Move the query or the blocking call",
        )
        step = current.get()
        if not isinstance(step, RunningStep) or isinstance(executor, ProcessPoolExecutor):
            return super().run_in_executor(executor, func, *args)
        awaited: list[asyncio.Future[Any]] = []
        thread = super().run_in_executor(
            executor, lambda: None if awaited and awaited[0].cancelled() else func(*args)
        )
        threads = step.threads = step.threads or set()
        threads.add(thread)
        thread.add_done_callback(threads.discard)
        thread.add_done_callback(lambda _: thread.cancelled() or thread.exception())
        awaited.append(asyncio.shield(thread))
        return awaited[0]

    @classmethod
    def run(cls, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on a new loop, on the calling thread."""
        with asyncio.Runner(loop_factory=cls) as runner:
            return runner.run(coroutine)


for _name in _IO_METHODS.split():
    setattr(WorkflowLoop, _name, _only_outside_bodies(_name))
