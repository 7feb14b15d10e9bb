"""Starts the engine's own threads."""

import threading
from collections.abc import Callable
from contextvars import Context


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Starts a daemon thread in an empty context, so that it is not part of any workflow."""
    thread = threading.Thread(name=f"dbos-{name}", target=target, daemon=True)
    Context().run(thread.start)
    return thread
