"""Starts the engine's own threads."""

import threading
from collections.abc import Callable
from contextvars import Context


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Starts a daemon thread that belongs to no workflow, whichever code happens to start it."""
    thread = threading.Thread(name=f"dbos-{name}", target=target, daemon=True)
    Context().run(thread.start)
    return thread
