"""The SQL that reads and writes the tables of a real DBOS application."""

from dataclasses import asdict, dataclass
from functools import cache
from hashlib import sha256
from typing import Literal, NamedTuple, Protocol

import orjson

from ... import errors
from ...db.statements import LIVE, Database, Row, Statement, among, each
from ...engine.outcomes import STREAM_CLOSED
from ...status import LIVE as LIVE_STATUSES
from .addresses import RemoteId, System
from .payloads import Stored

#: The versions of DBOS's schema that this SQL fits: from TypeScript's 5.3 to Python's 3.9.
VERSIONS = range(123, 143)
#: From this version on, a suspended workflow can wait for another's result.
_HAS_RESULT_WAITERS = 136
_ROWS_PER_INSERT = 1000


class Question(NamedTuple):
    """What a caller wants to know about a workflow, beyond its status."""

    id: RemoteId
    #: "start" asks only for the status, and is over once the workflow exists.
    kind: Literal["start", "result", "event", "stream"]
    #: For events, None asks for all of them.
    key: str | None = None
    offset: int = 0
    limit: int = 1


class Answer(NamedTuple):
    """A workflow's status, and the outcome, events or stream values that were asked for."""

    #: None if there is no such workflow.
    status: str | None
    items: list[Stored]
    ended_at: int | None = None
    passed_deadline: bool = False

    def ends(self, question: Question) -> bool:
        """Returns whether a wait that asked this question is over."""
        if question.kind == "start":
            return self.status is not None
        return bool(self.items) or self.status not in LIVE_STATUSES


@dataclass(frozen=True, kw_only=True)
class NewWorkflows:
    """The columns that the workflows of one start have in common. Times are in milliseconds."""

    name: str
    queue: str
    #: It is the same in every try of one call, which so recognises the rows that it has made.
    token: str
    class_name: str | None = None
    config_name: str | None = None
    app_name: str | None = None
    partition: str | None = None
    priority: int | None = None
    dedup_key: str | None = None
    attributes: str | None = None
    delay_ms: int | None = None
    delay_until: int | None = None
    timeout_ms: int | None = None
    deadline_ms: int | None = None
    deadline: int | None = None


class Existing(NamedTuple):
    """The workflow that has the id or the deduplication key that a start wanted."""

    id: str
    name: str
    token: str | None


class Application(Protocol):
    """What can be done to a DBOS application: by ``Tables``, or by a stand-in in a test."""

    def insert(self, shared: NewWorkflows, inputs: dict[str, str]) -> int:
        """Queues a workflow for each id that is free, and returns how many that were."""

    def find(self, shared: NewWorkflows, id: str) -> Existing | None:
        """Returns the workflow that has the id or, failing that, the deduplication key."""

    def send(self, id: RemoteId, text: str, topic: str, message_id: str) -> bool:
        """Sends a message once. Returns False if the workflow had ended before it was sent."""

    def cancel(self, id: RemoteId, *, children: bool) -> list[str]:
        """Cancels a workflow, and returns the ids of those that had not ended."""

    def ask(self, questions: list[Question], *, with_text: bool = True) -> list[Answer]:
        """Returns an answer to each question. They are all read at the same moment."""


#: The stand-ins that tests have put in the place of applications.
stand_ins: dict[System, Application] = {}

_NOW = "(extract(epoch FROM clock_timestamp()) * 1000)::bigint"

# In these, "dbos." stands for the application's schema.
_SQL = {
    "exists": "SELECT to_regclass('dbos.dbos_migrations') IS NOT NULL",
    "version": "SELECT max(version) FROM dbos.dbos_migrations",
    # DBOS's own enqueue_workflow() does not say whether it has made the row, and it would abort the
    # caller's transaction if the deduplication key is taken.
    "insert": f"""
        WITH given AS (SELECT * FROM json_each_text(%(inputs)s::json)),
        made AS (
            INSERT INTO dbos.workflow_status (
                workflow_uuid, status, name, class_name, config_name, application_name, queue_name,
                queue_partition_key, priority, deduplication_id, attributes, delay_until_epoch_ms,
                workflow_timeout_ms, workflow_deadline_epoch_ms, recovery_attempts, serialization,
                creator_xid
            )
            SELECT key, CASE WHEN delay_until IS NULL THEN 'ENQUEUED' ELSE 'DELAYED' END,
                %(name)s::text, %(class_name)s::text, %(config_name)s::text, %(app_name)s::text,
                %(queue)s::text, %(partition)s::text, coalesce(%(priority)s::int, 0),
                %(dedup_key)s::text, %(attributes)s::jsonb, delay_until, %(timeout_ms)s::bigint,
                coalesce(%(deadline)s::bigint, {_NOW} + %(deadline_ms)s::bigint), 0,
                'portable_json', %(token)s::text
            FROM given, coalesce(%(delay_until)s::bigint, {_NOW} + %(delay_ms)s::bigint) delay_until
            ON CONFLICT DO NOTHING RETURNING workflow_uuid
        ),
        -- Retention may have left the arguments of an earlier workflow with this id.
        inputs AS (
            INSERT INTO dbos.workflow_input (workflow_uuid, inputs)
            SELECT key, value FROM given WHERE key IN (SELECT * FROM made)
            ON CONFLICT (workflow_uuid) DO UPDATE
            SET inputs = excluded.inputs, retention_timestamp = excluded.retention_timestamp
        )
        SELECT count(*) FROM made
    """,
    "find": """
        SELECT workflow_uuid, name, creator_xid FROM dbos.workflow_status
        WHERE workflow_uuid = %(id)s::text
            OR queue_name = %(queue)s::text AND deduplication_id = %(dedup_key)s::text
        ORDER BY workflow_uuid <> %(id)s::text LIMIT 1
    """,
    # The lock keeps the workflow from being deleted before the message is inserted.
    "receiver": f"""
        SELECT status IN {LIVE},
            EXISTS (SELECT FROM dbos.notifications WHERE message_uuid = %(message_id)s::text)
        FROM dbos.workflow_status WHERE workflow_uuid = %(id)s::text FOR KEY SHARE
    """,
    "send": """
        SELECT FROM dbos.send_message(
            %(id)s::text, %(text)s::json, %(topic)s::text, %(message_id)s::text
        )
    """,
    "cancel": f"""
        UPDATE dbos.workflow_status SET
            status = 'CANCELLED', owner_xid = NULL, deduplication_id = NULL,
            started_at_epoch_ms = NULL, updated_at = {_NOW}, completed_at = {_NOW}
        WHERE workflow_uuid = {among("ids")} AND status IN {LIVE} RETURNING workflow_uuid
    """,
    # A wake time of 0 has the application run a suspended workflow again.
    "wake_waiters": f"""
        UPDATE dbos.workflow_status w SET delay_until_epoch_ms = CASE
            WHEN w.status = 'SUSPENDED' AND w.suspend_key = ANY(
                ARRAY['__dbos_wait_first__'] || ARRAY(
                    SELECT '__dbos_result__:' || id FROM {each("ids")} id
                )
            ) THEN 0 ELSE w.delay_until_epoch_ms
        END
        WHERE w.workflow_uuid = ANY(ARRAY(
            SELECT unnest(result_waiter_ids) FROM dbos.workflow_status
            WHERE workflow_uuid = {among("ids")}
        ))
    """,
    "children": f"""
        SELECT workflow_uuid FROM dbos.workflow_status WHERE parent_workflow_id = {among("ids")}
    """,
    "ask": f"""
        SELECT w.status, (
            SELECT json_agg(json_build_array(
                key, CASE WHEN %(with_text)s::bool THEN text END, format
            ) ORDER BY at)::text
            FROM (
                -- Older releases kept the outcome in the status row.
                SELECT 0 AS at, NULL::json AS key, w.serialization AS format, CASE w.status
                    WHEN 'SUCCESS' THEN coalesce(o.output, w.output) ELSE coalesce(o.error, w.error)
                END AS text
                FROM (SELECT) one LEFT JOIN dbos.workflow_output o ON o.workflow_uuid = q.id
                WHERE (q.kind, w.status)
                    IN (('result', 'SUCCESS'), ('result', 'ERROR'), ('event', 'ERROR'))
                UNION ALL
                SELECT 1, to_json(key), serialization, value FROM dbos.workflow_events
                WHERE q.kind = 'event' AND workflow_uuid = q.id AND coalesce(key = q.key, true)
                UNION ALL (
                    SELECT "offset", to_json("offset"), serialization, value FROM dbos.streams
                    WHERE q.kind = 'stream' AND workflow_uuid = q.id AND key = q.key
                        -- A reader that is past the end of a closed stream gets the closing mark.
                        AND "offset" >= least(q.start, (
                            SELECT CASE WHEN value = '{STREAM_CLOSED.text}' THEN "offset" END
                            FROM dbos.streams WHERE workflow_uuid = q.id AND key = q.key
                            ORDER BY "offset" DESC LIMIT 1
                        ))
                    ORDER BY "offset" LIMIT q.most
                )
            ) item
        ), w.completed_at, coalesce(w.workflow_deadline_epoch_ms <= w.completed_at, false)
        FROM ROWS FROM (
            json_to_recordset(%(questions)s::json)
            AS (id text, kind text, key text, "offset" int, "limit" int)
        ) WITH ORDINALITY AS q(id, kind, key, start, most, n)
        LEFT JOIN LATERAL (
            SELECT * FROM dbos.workflow_status WHERE workflow_uuid = q.id LIMIT 1
        ) w ON true
        ORDER BY q.n
    """,
}


@cache
def _statement(name: str, schema: str) -> Statement:
    # A worker prepares statements by name, so each schema's need names of their own.
    digest = sha256(schema.encode()).hexdigest()[:8]
    return Statement(f"remote_{name}_{digest}", _SQL[name].replace("dbos.", f'"{schema}".'))


def application(db: Database, system: System) -> Application:
    """Returns the application whose tables ``db`` reaches, or raises ``SetupError``."""
    return stand_ins.get(system) or Tables(db, system)


class Tables(Application):
    """A DBOS application's tables, on one connection, in a version that this code knows."""

    def __init__(self, db: Database, system: System) -> None:
        self._db, self._schema = db, system.schema
        # It is read every time, since the application may be upgraded while this process runs.
        if not self._run("exists")[0][0]:
            raise errors.SetupError(
                f"There is no DBOS application in {system}: it has no table dbos_migrations. "
                "Launch the application once, or correct schema= and database= in remote()."
            )
        self._version = self._run("version")[0][0] or 0
        if self._version not in VERSIONS:
            outdated = "DBOS" if self._version < VERSIONS[0] else "dbos_django"
            raise errors.SetupError(
                f"DBOS's tables in {system} have the schema version {self._version}, and only "
                f"versions {VERSIONS[0]} to {VERSIONS[-1]} are known. Upgrade {outdated}."
            )

    def _run(self, statement: str, /, **parameters: object) -> list[Row]:
        return self._db.run(_statement(statement, self._schema), **parameters)

    def insert(self, shared: NewWorkflows, inputs: dict[str, str]) -> int:
        rows = list(inputs.items())
        batches = (rows[at : at + _ROWS_PER_INSERT] for at in range(0, len(rows), _ROWS_PER_INSERT))
        return sum(self._run("insert", inputs=dict(b), **asdict(shared))[0][0] for b in batches)

    def find(self, shared: NewWorkflows, id: str) -> Existing | None:
        rows = self._run("find", id=id, queue=shared.queue, dedup_key=shared.dedup_key)
        return Existing(*rows[0]) if rows else None

    def send(self, id: RemoteId, text: str, topic: str, message_id: str) -> bool:
        if not (rows := self._run("receiver", id=id.bare, message_id=message_id)):
            raise errors.not_found(id)
        is_live, was_sent = rows[0]
        if is_live and not was_sent:
            self._run("send", id=id.bare, text=text, topic=topic, message_id=message_id)
        return bool(is_live or was_sent)

    def cancel(self, id: RemoteId, *, children: bool) -> list[str]:
        if self.ask([Question(id, "start")])[0].status is None:
            raise errors.not_found(id)
        cancelled, level, seen = [], [id.bare], {id.bare}
        # Each level is cancelled before its children are read, so that it starts no more of them.
        while level:
            cancelled += [each for (each,) in self._run("cancel", ids=level)]
            below = self._run("children", ids=level) if children else []
            level = [child for (child,) in below if child not in seen]
            seen.update(level)
        if cancelled and self._version >= _HAS_RESULT_WAITERS:
            self._run("wake_waiters", ids=cancelled)
        return cancelled

    def ask(self, questions: list[Question], *, with_text: bool = True) -> list[Answer]:
        given = [question._asdict() | {"id": question.id.bare} for question in questions]
        return [
            Answer(status, [Stored(*item) for item in orjson.loads(items or "[]")], *ending)
            for status, items, *ending in self._run("ask", questions=given, with_text=with_text)
        ]
