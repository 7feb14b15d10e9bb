"""Tells the three kinds of failure apart.

| Kind           | Examples                      | What the engine does                         |
|----------------|-------------------------------|----------------------------------------------|
| An outage      | A restart, a full disk        | Records nothing, and runs the step again     |
| A code error   | ``NameError``, ``TypeError``  | Blocks the workflow instead of compensating  |
| The business's | Every other exception         | Retries the step, fails and compensates      |
"""

import traceback
from collections.abc import Iterator
from weakref import WeakSet

import psycopg
from django.db.utils import DatabaseErrorWrapper

from .conf import config
from .errors import SerializationError, UsageError

#: The default of ``@workflow(pause_on=...)``.
CODE_ERRORS: tuple[type[BaseException], ...] = (
    NameError,
    AttributeError,
    TypeError,
    KeyError,
    IndexError,
    ZeroDivisionError,
    ImportError,
    SyntaxError,
    UsageError,
    SerializationError,
)

# The codes and prefixes below are SQLSTATEs, from the appendix "PostgreSQL Error Codes".

#: The session is gone, or is of no more use.
_BAD_SESSION = (
    "08",  # Connection exceptions. PgBouncer reports all of its own failures as 08P01.
    "25006",  # Read-only: a standby, or a server that protects its last disk space.
    "57P",  # The server is stopping, starting or recovering, or has ended the session.
)
#: The server cannot do its work, whatever the query is.
_BAD_SERVER = (
    *("53000", "53100", "53200", "53300"),  # Out of disk, memory or connections.
    "580",  # I/O errors and the like. A missing file (58P01) may be one that the query names.
)
#: In the engine's own SQL, only these come from what the caller passed or did before.
_CALLERS_FAULT = (
    "22",  # Bad data.
    "23",  # A violated constraint.
    "25P02",  # An earlier statement has broken the transaction.
    "54",  # A value too large for Postgres.
)
#: libpq gives these mistakes in a query the same type as a broken connection, and no SQLSTATE.
_CLIENT_MISTAKES = ("number of parameters must be", "another command is already in progress")

#: The psycopg connections behind the engine's alias, in a process that runs workflows.
engine_connections: WeakSet[object] = WeakSet()


def is_code_error(error: BaseException, pause_on: tuple[type[BaseException], ...]) -> bool:
    if isinstance(error, BaseExceptionGroup) and error.subgroup(pause_on) is not None:
        return True
    return isinstance(error, pause_on)


def is_outage(error: BaseException, *, engine_sql: bool = False) -> bool:
    """Whether trouble with the engine's database is behind this exception.

    ``engine_sql`` says that one of the engine's own statements failed. No workflow is to blame for
    a timeout or a missing privilege there, as it would be in a query of its own.
    """
    if engine_sql:
        cause = driver_error(error)
        if cause is not None and cause.sqlstate and not cause.sqlstate.startswith(_CALLERS_FAULT):
            return True
    return any(
        is_bad_session(cause) or (cause.sqlstate or "").startswith(_BAD_SERVER)
        for cause in engine_database_errors(error)
    )


def is_from_users_trigger(error: BaseException) -> bool:
    """Whether a function in the database raised it, other than on the engine's tables.

    A deferred trigger runs in the COMMIT, which is sent together with the engine's checkpoint.
    Only the context that Postgres reports tells its error from the checkpoint's.
    """
    cause = driver_error(error)
    context = cause.diag.context if cause is not None else None
    return context is not None and "dbos_" not in context


def is_bad_session(error: psycopg.Error) -> bool:
    """Whether only a new connection can get past this error."""
    if error.sqlstate is not None:
        return error.sqlstate.startswith(_BAD_SESSION)
    if isinstance(error, psycopg.InterfaceError):
        return "connection" in str(error)
    # A refused or broken connection, a failed login, or the timeout of Django's pool.
    return isinstance(error, psycopg.OperationalError) and not any(
        mistake in str(error) for mistake in _CLIENT_MISTAKES
    )


def driver_error(error: BaseException) -> psycopg.Error | None:
    """The psycopg error that Django, or the engine on top of Django, has wrapped in this one."""
    cause: BaseException | None = error
    for _ in range(3):
        if cause is None or isinstance(cause, psycopg.Error):
            return cause
        cause = cause.__cause__
    return None


def engine_database_errors(error: BaseException) -> Iterator[psycopg.Error]:
    """The errors of the engine's database among an exception and all that led to it.

    A step may well catch one and raise an error of its own, which is then no verdict of the
    business either.
    """
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (link := pending.pop()) is None or id(link) in seen:
            continue
        seen.add(id(link))
        if (cause := driver_error(link)) is not None and _came_from_engine_alias(link):
            yield cause
        pending += (link.__context__, link.__cause__)
        if isinstance(link, BaseExceptionGroup):
            pending += link.exceptions


def _came_from_engine_alias(error: BaseException) -> bool:
    """Neither Django's errors nor psycopg's name their connection, so the traceback has to.

    An exception that was rebuilt from a checkpoint has no such frame, and is never an outage.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is DatabaseErrorWrapper.__exit__.__code__:
            return bool(frame.f_locals["self"].wrapper.alias == config().database)
        # Django does not wrap the errors of cursor.copy().
        owner = frame.f_locals.get("self") if isinstance(error, psycopg.Error) else None
        if issubclass(type(owner), psycopg.Cursor | psycopg.Copy):
            return getattr(owner, "connection", None) in engine_connections
    return False
