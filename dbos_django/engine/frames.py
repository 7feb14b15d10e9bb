"""Frees the local variables that an exception keeps in memory."""


def let_go(error: BaseException, keep: BaseException | None = None) -> None:
    """Drops the tracebacks of an exception that has been reported, and of all that led to it.

    A traceback holds every frame that the exception passed through, and often one of those holds
    the exception. Such a cycle stays until a full garbage collection, however large its variables
    are. The frames themselves are not cleared, since that would close a coroutine that is waiting.

    ``keep`` is an exception that is still in use. It and what led to it keep their tracebacks.
    """
    kept = _chain(keep)
    for key, link in _chain(error).items():
        if key not in kept:
            link.with_traceback(None)  # A frozen dataclass would refuse an assignment.


def _chain(error: BaseException | None) -> dict[int, BaseException]:
    found: dict[int, BaseException] = {}
    pending = [error]
    while pending:
        if (link := pending.pop()) is not None and id(link) not in found:
            found[id(link)] = link
            pending += [link.__cause__, link.__context__]
            if isinstance(link, BaseExceptionGroup):
                pending += link.exceptions
    return found
