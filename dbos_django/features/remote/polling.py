"""Wakes the suspended workflows whose wait for a DBOS application is over.

That application writes no wake-ups for us. So each worker process reads the waits of the kind
"remote", and asks each application about a whole batch of them in one query.
"""

from collections.abc import Callable
from typing import NamedTuple

import psycopg
from django.db import Error as DatabaseError
from django.db import connections

from ...db.statements import Database, Statement
from ...engine import wakeups
from ...errors import SetupError
from ...status import Status
from .addresses import System
from .tables import stand_ins
from .watching import by_system, find_ended, question_of

_WAITS = Statement(
    "remote_waits",
    f"""
    SELECT id, key FROM dbos_waiters WHERE kind = 'remote' AND id > %(after)s::bigint
    ORDER BY id LIMIT {wakeups.BATCH}
    """,
)


class Poll(NamedTuple):
    """What one look at all the waits has found."""

    #: The applications that were waited for.
    systems: set[System]
    #: How many waits were over.
    finished: int


def poll(db: Database, on_error: Callable[[Exception], None]) -> Poll:
    """Checks every wait once. Trouble with one application leaves its waits as they are."""
    systems: set[System] = set()
    after = finished = 0
    while rows := db.run(_WAITS, after=after):
        asked = {id: question_of(key) for id, key in rows}
        #: For each question whose wait is over, whether the waiter is to get an error.
        failed = {}
        for system, questions in by_system(asked.values()).items():
            systems.add(system)
            try:
                for question, answer in find_ended(db, system, questions).items():
                    failed[question] = answer.status != Status.SUCCESS
            except SetupError as error:
                on_error(error)
                # A workflow that is woken meets the refusal too, and is blocked where people see
                # it. But a database that these settings lack may be known to another worker.
                if system.database in connections or system in stand_ins:
                    failed |= dict.fromkeys(questions, True)
            except (DatabaseError, psycopg.Error) as error:
                on_error(error)
        if over := {id: failed[question] for id, question in asked.items() if question in failed}:
            finished += wakeups.finish(db, over)
        if len(rows) < wakeups.BATCH:
            break
        after = rows[-1][0]
    return Poll(systems, finished)
