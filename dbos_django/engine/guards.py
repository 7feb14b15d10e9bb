"""Refuses what would make a replay differ: a body's own queries and threads."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from ..conf import config
from ..db import thread_connections
from ..errors import UsageError
from . import thread_origins
from .scope import RunningStep, current

_COMMENTS = r"(?:\s|\(|/\*.*?\*/|--[^\n]*)*+"
_READS = re.compile(
    rf"{_COMMENTS}(?:SELECT|SHOW|SET|EXPLAIN|PRAGMA|BEGIN|SAVEPOINT|RELEASE|ROLLBACK"
    r"|WITH(?!.*\b(?:INSERT|UPDATE|DELETE|MERGE)\b))\b",
    re.IGNORECASE | re.DOTALL,
)


def _guard_query(
    execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any
) -> Any:
    scope = current.get() or thread_origins.step_or_refuse("the database")
    if isinstance(scope, RunningStep):
        if scope.is_aborted:
            scope.cancel_sent.wait(10)  # Or the abort would cancel a query that cleans up after it.
        alias = context["connection"].alias
        if scope.transactional and alias != config().database and not _READS.match(str(sql)):
            raise UsageError(
                f"The @transaction step {scope.name} writes to the database {alias!r}, but only "
                f"{config().database!r} commits with its checkpoint. Write there in a @step."
            )
    elif scope is not None and scope.in_body:
        raise UsageError(
            f"The workflow {scope.claim.name} queries the database in its body, where a replay "
            "could get another answer. Move the query into a @dbos.transaction or @dbos.step "
            f"function. The query began: {str(sql)[:120]}"
        )
    return execute(sql, params, many, context)


def adopt(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    """Puts the guard on one of Django's connections."""
    if getattr(connection, "is_engines_own", False):
        return
    thread_connections.track(connection)
    if _guard_query not in connection.execute_wrappers:
        # At the front, because Django's execute_wrapper() takes its own off the end.
        connection.execute_wrappers.insert(0, _guard_query)


@cache
def install() -> None:
    """Installs the guards in a process that runs workflows. A web process never calls it."""
    connection_created.connect(adopt)
    thread_origins.install()


def install_in_caller() -> None:
    """Installs the guards for runs on the calling thread, whose connections may be open already."""
    install()
    for connection in connections.all(initialized_only=True):
        adopt(connection)
