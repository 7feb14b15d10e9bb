"""Frees the local variables that an exception keeps in memory."""

from ..failures import related_errors


def let_go(error: BaseException, keep: BaseException | None = None) -> None:
    """Drops the tracebacks of an exception that has been reported, and of all that led to it.

    A traceback holds every frame that the exception passed through, and often one of those holds
    the exception. Such a cycle stays until a full garbage collection, however large its variables
    are. The frames themselves are not cleared, since that would close a coroutine that is waiting.

    ``keep`` is an exception that is still in use. It and what led to it keep their tracebacks.
    """
    kept = set(map(id, related_errors(keep)))
    for link in related_errors(error):
        if id(link) not in kept:
            link.with_traceback(None)  # A frozen dataclass would refuse an assignment.
