"""The queries that find the schedules that are due, or that differ from a worker's code."""

from typing import TYPE_CHECKING, NamedTuple

from ...conf import config
from ...db.statements import Database, Statement, among

if TYPE_CHECKING:
    from ...models import Schedule, ScheduleQuerySet


def model() -> "type[Schedule]":
    """Returns the ``Schedule`` model. This module is imported before Django has loaded models."""
    from ...models import Schedule

    return Schedule


def rows() -> "ScheduleQuerySet":
    """Returns the schedules of this ``DBOS["APP_NAME"]``."""
    return model().objects.of_this_app()


# A declared schedule is fired only by workers whose code declares it, so it stops when the last of
# them does. A schedule that was created at run time is fired by any worker that has its workflow.
_CAN_FIRE = f"""
    NOT paused AND removed_at IS NULL AND CASE
        WHEN declaration IS NOT NULL THEN declaration = %(declared)s::jsonb ->> name
        ELSE workflow_name = {among("workflows")}
            AND coalesce(application_name = %(app)s::text, true)
    END
"""

# A worker of 0.1.0 fails on a kind of timing that it does not know, and sets a time to try again.
# That must hold back only itself.
_RETRY_AT = """
    CASE WHEN NOT starts_with(coalesce(problem, ''), 'InvalidArgument: The cron expression')
    THEN retry_at END
"""

# Whether a live worker has the stored declaration.
_STILL_DECLARED = "EXISTS (SELECT FROM dbos_workers w WHERE s.declared_by ? w.id AND NOT stopping)"

_SNAPSHOT = Statement(
    "schedule_snapshot",
    f"""
    SELECT dbos_now(),
        (
            SELECT min(greatest(next_tick_at, retry_at)) FROM (
                SELECT next_tick_at, {_RETRY_AT} AS retry_at FROM dbos_schedules
                WHERE next_tick_at IS NOT NULL AND {_CAN_FIRE} ORDER BY next_tick_at LIMIT 1000
            ) soonest
        ),
        (
            SELECT coalesce(json_agg(name ORDER BY name), '[]') FROM (
                -- This code declares these, and their rows are missing or need updating.
                SELECT key AS name FROM jsonb_each_text(%(declared)s::jsonb)
                LEFT JOIN dbos_schedules s ON s.name = key
                WHERE CASE WHEN s.declaration = value
                    THEN s.removed_at IS NOT NULL OR NOT s.declared_by ? %(worker)s::text
                    ELSE NOT {_STILL_DECLARED}
                END
                UNION ALL
                -- Neither this code nor any live worker declares these any more.
                SELECT name FROM dbos_schedules s
                WHERE declaration IS NOT NULL AND removed_at IS NULL
                    AND NOT %(declared)s::jsonb ? name
                    AND application_name IS NOT DISTINCT FROM %(app)s::text
                    AND NOT {_STILL_DECLARED}
            ) differing
        )
    """,
)


class Code(NamedTuple):
    """This describes the schedules and the workflows that one worker's code defines."""

    #: Each declared schedule's digest, by name.
    declared: dict[str, str]
    workflows: list[str]


class ScheduleSnapshot(NamedTuple):
    """A snapshot says what a worker has to do about schedules, at the database's time ``now``."""

    now: int
    next_due: int | None
    #: The names of the schedules whose rows should be updated to match this worker's code.
    outdated: list[str]


def snapshot(db: Database, worker: str, code: Code) -> ScheduleSnapshot:
    return ScheduleSnapshot(
        *db.run(_SNAPSHOT, worker=worker, app=config().app_name, **code._asdict())[0]
    )


_LOCK_DUE = Statement(
    "lock_due_schedules",
    f"""
    SELECT name, (
        SELECT min(started_at) FROM dbos_workers w
        WHERE heartbeat_at > dbos_now() - 3000 AND NOT stopping AND CASE
            WHEN declaration IS NOT NULL THEN declared_by ? w.id
            ELSE w.workflow_names ? workflow_name
                AND coalesce(s.application_name = w.application_name, true)
        END
    )
    FROM dbos_schedules s
    WHERE next_tick_at <= %(now)s::bigint AND coalesce({_RETRY_AT}, 0) <= %(now)s::bigint
        AND {_CAN_FIRE}
    ORDER BY next_tick_at, name LIMIT %(limit)s::int FOR UPDATE OF s SKIP LOCKED
    """,
)


def lock_due(db: Database, code: Code, now: int, limit: int) -> dict[str, int | None]:
    """Locks the due schedules that this worker can fire, oldest tick first.

    Returns, by name, the time since which some live worker has been able to fire each. A tick from
    before that time was missed, while a later one is only late.
    """
    return dict(db.run(_LOCK_DUE, now=now, limit=limit, app=config().app_name, **code._asdict()))


_LIVE_WORKERS = Statement(
    "live_workers", f"SELECT id FROM dbos_workers WHERE id = {among('ids')} AND NOT stopping"
)


def live_workers(db: Database, workers: list[str]) -> list[str]:
    """Returns those of the workers that are still registered and are not stopping."""
    return [id for (id,) in db.run(_LIVE_WORKERS, ids=workers)] if workers else []
