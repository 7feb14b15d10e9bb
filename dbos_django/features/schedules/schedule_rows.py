"""Finding the schedules that need a worker's attention."""

from typing import TYPE_CHECKING, NamedTuple

from ...conf import config
from ...db.statements import Database, Statement, among

if TYPE_CHECKING:
    from ...models import Schedule, ScheduleQuerySet


def model() -> "type[Schedule]":
    from ...models import Schedule

    return Schedule


def rows() -> "ScheduleQuerySet":
    return model().objects.of_this_app()


# A declared schedule is fired only by code that declares it, so it stops with the last such
# worker. One made at run time is fired by code that has its workflow.
_MINE = f"""
    NOT paused AND removed_at IS NULL AND CASE
        WHEN declaration IS NOT NULL THEN declaration = %(declared)s::jsonb ->> name
        ELSE workflow_name = {among("workflows")}
            AND coalesce(application_name = %(app)s::text, true)
    END
"""

_UPHELD = "EXISTS (SELECT FROM dbos_workers w WHERE s.declared_by ? w.id AND NOT stopping)"

_SURVEY = Statement(
    "survey_schedules",
    f"""
    SELECT dbos_now(),
        (
            SELECT min(greatest(next_tick_at, retry_at)) FROM (
                SELECT next_tick_at, retry_at FROM dbos_schedules
                WHERE next_tick_at IS NOT NULL AND {_MINE} ORDER BY next_tick_at LIMIT 1000
            ) soonest
        ),
        (
            SELECT coalesce(json_agg(name ORDER BY name), '[]') FROM (
                SELECT key AS name FROM jsonb_each_text(%(declared)s::jsonb)
                LEFT JOIN dbos_schedules s ON s.name = key
                WHERE CASE WHEN s.declaration = value
                    THEN s.removed_at IS NOT NULL OR NOT s.declared_by ? %(worker)s::text
                    ELSE NOT {_UPHELD}
                END
                UNION ALL
                SELECT name FROM dbos_schedules s
                WHERE declaration IS NOT NULL AND removed_at IS NULL
                    AND NOT %(declared)s::jsonb ? name
                    AND application_name IS NOT DISTINCT FROM %(app)s::text AND NOT {_UPHELD}
            ) differing
        )
    """,
)


class Code(NamedTuple):
    """What a worker's code has."""

    #: Each declared schedule's digest, by name.
    declared: dict[str, str]
    workflows: list[str]


class ScheduleSnapshot(NamedTuple):
    now: int
    next_due: int | None
    #: Schedules whose rows should be brought into line with this worker's code.
    outdated: list[str]


def snapshot(db: Database, worker: str, code: Code) -> ScheduleSnapshot:
    return ScheduleSnapshot(
        *db.run(_SURVEY, worker=worker, app=config().app_name, **code._asdict())[0]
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
    WHERE next_tick_at <= %(now)s::bigint AND coalesce(retry_at, 0) <= %(now)s::bigint AND {_MINE}
    ORDER BY next_tick_at, name LIMIT %(limit)s::int FOR UPDATE OF s SKIP LOCKED
    """,
)


def lock_due(db: Database, code: Code, now: int, limit: int) -> dict[str, int | None]:
    """Due schedules, oldest tick first, each with since when a live worker could have fired it."""
    return dict(db.run(_LOCK_DUE, now=now, limit=limit, app=config().app_name, **code._asdict()))


_ALIVE = Statement(
    "live_workers", f"SELECT id FROM dbos_workers WHERE id = {among('ids')} AND NOT stopping"
)


def live_workers(db: Database, workers: list[str]) -> list[str]:
    return [row[0] for row in db.run(_ALIVE, ids=workers)] if workers else []
