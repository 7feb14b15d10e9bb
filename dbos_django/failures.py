"""Sorts exceptions into the three kinds that the engine treats differently.

| Kind           | Examples                      | What the engine does                         |
|----------------|-------------------------------|----------------------------------------------|
| An outage      | A restart, a full disk        | Records nothing, and runs the step again     |
| A code error   | ``NameError``, ``TypeError``  | Blocks the workflow instead of compensating  |
| Ordinary       | Every other exception         | Retries the step, fails and compensates      |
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

#: These mean that the connection is gone or can no longer be used.
_BAD_SESSION = (
    "08",  # Connection exceptions. PgBouncer reports all of its own failures as 08P01.
    "25006",  # Read-only: a standby, or a server that protects its last disk space.
    "57P",  # The server is stopping, starting or recovering, or has ended the session.
)
#: These mean that the server cannot do its work, whatever the query is.
_BAD_SERVER = (
    *("53000", "53100", "53200", "53300"),  # Out of disk, memory or connections.
    "580",  # I/O errors and the like. A missing file (58P01) may be one that the query names.
)
#: When the engine's own SQL fails, only these are caused by the caller's arguments or earlier
#: queries.
_CALLERS_FAULT = (
    "22",  # Bad data.
    "23",  # A violated constraint.
    "25P02",  # An earlier statement has broken the transaction.
    "54",  # A value too large for Postgres.
)
#: The messages of mistakes in a query that look like a broken connection: they have the same
#: exception class, and no SQLSTATE.
_CLIENT_MISTAKES = ("number of parameters must be", "another command is already in progress")

#: The psycopg connections to the engine's database, in a process that runs workflows.
engine_connections: WeakSet[object] = WeakSet()
#: Errors that look like an outage, but that a step has caused by making its transaction read-only.
steps_own_errors: WeakSet[psycopg.Error] = WeakSet()


def is_code_error(error: BaseException, pause_on: tuple[type[BaseException], ...]) -> bool:
    """Returns whether the exception shows that the code is wrong."""
    return includes(error, pause_on)


def includes(error: BaseException, types: tuple[type[BaseException], ...]) -> bool:
    """Returns whether the exception, or any member of a group, is of one of the types.

    ``subgroup()`` would do, but it raises ``RecursionError`` for a group that is deeply nested.
    """
    pending, seen = [error], set()
    while pending:
        if isinstance(member := pending.pop(), types):
            return True
        if isinstance(member, BaseExceptionGroup) and id(member) not in seen:
            seen.add(id(member))
            pending += member.exceptions
    return False


def is_outage(error: BaseException, *, engine_sql: bool = False) -> bool:
    """Returns whether this exception was caused by trouble with the engine's database.

    Pass ``engine_sql`` if one of the engine's own statements failed. More errors then count: a
    timeout or a missing privilege is not the workflow's fault there, as it would be in the
    workflow's own query.
    """
    if engine_sql and (cause := driver_error(error)) is not None:
        is_callers = cause in steps_own_errors or (cause.sqlstate or "").startswith(_CALLERS_FAULT)
        if cause.sqlstate and not is_callers:
            return True
    return any(
        is_bad_session(cause) or (cause.sqlstate or "").startswith(_BAD_SERVER)
        for cause in engine_database_errors(error)
    )


def is_from_users_trigger(error: BaseException) -> bool:
    """Returns whether a trigger or another database function of the project's raised the error.

    A deferred trigger runs during COMMIT, which is sent together with the engine's checkpoint. Only
    the context that Postgres reports shows which of the two has failed.
    """
    cause = driver_error(error)
    context = cause.diag.context if cause is not None else None
    return context is not None and "dbos_" not in context


def is_bad_session(error: psycopg.Error) -> bool:
    """Returns whether the connection must be replaced after this error."""
    if error.sqlstate is not None:
        return error.sqlstate.startswith(_BAD_SESSION) and error not in steps_own_errors
    if isinstance(error, psycopg.InterfaceError):
        return "connection" in str(error)
    # A refused or broken connection, a failed login, or the timeout of Django's pool.
    return isinstance(error, psycopg.OperationalError) and not any(
        mistake in str(error) for mistake in _CLIENT_MISTAKES
    )


def driver_error(error: BaseException) -> psycopg.Error | None:
    """Returns the psycopg error inside this one, which Django and the engine may have wrapped."""
    cause: BaseException | None = error
    for _ in range(3):
        if cause is None or isinstance(cause, psycopg.Error):
            return cause
        cause = cause.__cause__
    return None


def engine_database_errors(error: BaseException) -> Iterator[psycopg.Error]:
    """Yields the errors of the engine's database in an exception, its causes and its members.

    The causes matter because a step may catch a database error and raise its own exception, which
    is then still the result of an outage.
    """
    for link in related_errors(error):
        if (cause := driver_error(link)) is not None and _came_from_engine_alias(link):
            yield cause


def has_bad_session(error: BaseException) -> bool:
    """Returns whether the error shows that a connection to the engine's database is unusable."""
    return any(map(is_bad_session, engine_database_errors(error)))


def related_errors(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an exception, all that led to it, and the members of the groups among those."""
    pending = [error]
    seen = set()
    while pending:
        if (link := pending.pop()) is None or id(link) in seen:
            continue
        seen.add(id(link))
        yield link
        pending += (link.__context__, link.__cause__)
        if isinstance(link, BaseExceptionGroup):
            pending += link.exceptions


def first_line(error: BaseException) -> str:
    """Returns the summary of a database's error, without the details and hints that follow."""
    return str(error).strip().partition("\n")[0]


def _came_from_engine_alias(error: BaseException) -> bool:
    """Returns whether the error came from the engine's database and not from another one.

    Neither Django's errors nor psycopg's say which connection raised them, so we look in the
    traceback. An exception that was rebuilt from a checkpoint has no such frame, and so is never an
    outage.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is DatabaseErrorWrapper.__exit__.__code__:
            return bool(frame.f_locals["self"].wrapper.alias == config().database)
        # Django does not wrap the errors of cursor.copy().
        owner = frame.f_locals.get("self") if isinstance(error, psycopg.Error) else None
        if issubclass(type(owner), psycopg.Cursor | psycopg.Copy):
            return getattr(owner, "connection", None) in engine_connections
    return False
