"""Hot statements read a few rows, however large the tables and whatever the statistics say."""

from contextlib import closing
from unittest.mock import Mock

import pytest
from django.db import connection

import dbos_django as dbos
from dbos_django import causes
from dbos_django.db.django_connection import DjangoConnection
from dbos_django.db.ownership import LatestCheckpoints
from dbos_django.db.statements import Statement
from dbos_django.db.worker_connection import WorkerConnection
from dbos_django.engine import checkpoints, draft_writes, drafts, histories, wakeups
from dbos_django.engine.claim import Claimant
from dbos_django.engine.outcomes import Outcome
from dbos_django.engine.run_results import ContinuedAsNew, Succeeded, Suspended, WaitCondition
from dbos_django.features import blocking, events, publishing, results
from dbos_django.features.blocking import requeue_blocked
from dbos_django.features.lifecycle import cancelling, targets
from dbos_django.features.maps import pacing
from dbos_django.features.messages import receiving, sending
from dbos_django.features.queues import snapshots, waiting_work
from dbos_django.features.queues.claiming import Claimer
from dbos_django.features.start import inserts
from dbos_django.features.streams import pages, writing
from dbos_django.serialization import dump
from dbos_django.worker import leases, saving

ROWS = 15_000
FEW = 400

READ = Statement(
    "rows_read",
    """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
    WHERE relname LIKE 'dbos%%' AND relkind IN ('r', 'i')
    """,
)


@dbos.workflow(name="planned")
def planned():
    pass


def sql(text):
    with connection.cursor() as cursor:
        cursor.execute(text)


def load(status, prefix, queue="NULL", partition="NULL", wake="NULL"):
    ids = f"FROM generate_series(1, {ROWS}) n, concat('{prefix}', n) id"
    sql(
        f"""
        INSERT INTO dbos_workflow_status (
            workflow_uuid, status, name, queue_name, queue_partition_key, delay_until_epoch_ms
        ) SELECT id, '{status}', 'planned', {queue}, {partition}, {wake} {ids};
        INSERT INTO dbos_workflow_input (workflow_uuid, inputs) SELECT id, '{{}}' {ids}
        """
    )
    if status == "SUCCESS":
        sql(
            f"""
            INSERT INTO dbos_workflow_output (workflow_uuid) SELECT id {ids};
            INSERT INTO dbos_operation_outputs (workflow_uuid, function_id, function_name)
            SELECT id, 1, 'step' {ids};
            INSERT INTO dbos_notifications (destination_uuid, topic, message)
            SELECT id, 't', '1' {ids};
            INSERT INTO dbos_streams (workflow_uuid, key, "offset", value)
            SELECT id, 'k', 0, '1' {ids};
            INSERT INTO dbos_workflow_events (workflow_uuid, key, value) SELECT id, 'k', '1' {ids}
            """
        )
    if status == "SUSPENDED":
        sql(
            f"INSERT INTO dbos_waiters (workflow_uuid, kind, target_uuid) "
            f"SELECT id, 'message', id {ids}"
        )


def count_reads(db):
    """Returns a dict that will have the most rows that each of the database's statements read."""
    read, run = {}, db.run

    def counting(statement, /, **parameters):
        before = run(READ)[0][0]
        rows = run(statement, **parameters)
        read[statement.name] = max(read.get(statement.name, 0), run(READ)[0][0] - before)
        return rows

    db.run = counting
    return read


def life_cycle(db):
    """Takes workflows through every hot statement. Returns the most that each has read."""
    run, read = db.run, count_reads(db)
    with db.transaction():
        limits = {"concurrency": 100, "partition_concurrency": 1, "rate_limit": [100, 1000]}
        snapshots.snapshot(db)
        Claimer(Claimant("w", "code")).claim(
            db, waiting_work.Backlog("keyed", True, limits), ["planned"], 3, 0
        )
        result = Claimer(Claimant("w", "code")).claim(
            db, waiting_work.Backlog("default", False, {}), ["planned"], 3, 0
        )
        first, second, third = (
            {"id": claim.id, "owner": claim.owner, "after": LatestCheckpoints()}
            for claim in result.claims
        )
        id = first["id"]
        step = checkpoints.checkpoint(1, "step", Outcome.of(1), 0, 0, None)
        checkpoints.write_steps(db, [first | step, second | step])
        checkpoints.commit_with_checkpoints(db, id, first["owner"], [1], [step | {"step": 2}])
        histories.read(db, [id])
        histories.read_small(db, [id])
        histories.steps(db, id, slice(0, None))
        events._save_event(db, publishing.Publisher(id, 3), "k", dump(1))
        events._read_event(db, id, "k")
        writing._insert_value(db, publishing.Publisher(id, 4), "k", dump(1))
        call_checkpoint = checkpoints.CallCheckpoint(
            caller=id,
            owner=first["owner"],
            after=[2],
            step=6,
            step_name="call",
            fingerprint=0,
            now=0,
        )
        values = {"target": id, "topic": "other", "value": "2", "value_format": ""}
        keys = {
            writing._APPEND_IN_BATCH: "k",
            events._SET_IN_BATCH: "k",
            sending._SEND_IN_BATCH: id,
        }
        for number, (form, key) in enumerate(keys.items(), 20):
            assert not form(db, [write := first | step | values | {"step": number, "key": key}])
            assert "is_declined" not in write
        child = inserts.NewWorkflow(id=f"{id}-7", inputs="{}", format="")
        common = inserts.SharedFields(name="unplanned", queue="other", parent=id)
        assert inserts.insert(db, common, [child], call_checkpoint | {"step": 7})
        pages.read_page(db, pages.PageRequest(id, "k", 0))
        its_run = Mock(with_owner=first.__or__, acts_for=None)
        step = Mock(step_id=8, latest_checkpoints=[2], run=its_run)
        unsaved = drafts.Drafts(step)
        unsaved.add(unsaved.draft("k", to_root=True), dump(3))
        assert not draft_writes.write_drafts(db, [unsaved.row()])
        assert not draft_writes.discard_drafts(db, [first | {"step": 8}])
        assert pages.read_page(db, pages.PageRequest(id, "k", 3)).discarded == [2]
        message = {
            "to": id,
            "topic": "t",
            "key": f"m{id}",
            "keyed": False,
            "text": "1",
            "format": "",
        }
        sending._insert(db, [message])
        assert receiving._consume(db, id, "t", 5)
        need = WaitCondition(
            cause=causes.Timer(), waits=[{"kind": "result", "target": second["id"], "batch": 1}]
        )
        for owned, ending in [
            (first, Suspended([need])),
            (second, Succeeded(dump(1))),
            (third, ContinuedAsNew(dump({}))),
        ]:
            writer, row = saving.as_write(Mock(with_owner=owned.__or__), ending)
            assert not writer(db, [row])
        assert wakeups.deliver(db, pacing.advance_all) == 1
        waits = [{"kind": kind, "target": id, "key": "k"} for kind in ("result", "event", "stream")]
        assert wakeups.which_are_over(db, [wait | {"stream_offset": 9} for wait in waits]) == [1]
        results.read_results(db, [id])
        cancelling.write_cancellations(db, targets.lock(db, [id]), compensate=True)
        wakeups.fire_timers(db)
        cancelling.expire(db)
        requeue_blocked(db, "code", None)
        blocking.forget_failed_replays(db, "code", ["planned"], None)
        leases.owned(db, "w", "")
        leases.requeue_crashed(db, "w", [""])
        leases.take_over(db)
    db.run = run
    return read


@pytest.mark.parametrize("statistics", ["none", "of empty tables", "of history alone", "current"])
def test_hot_statements_read_few_rows(transactional_db, statistics):
    # Emptying a table keeps the statistics of its columns, which earlier tests may have caused.
    sql("DELETE FROM pg_statistic WHERE starelid::regclass::text LIKE 'dbos%'")
    own = WorkerConnection("test")
    if statistics == "of empty tables":
        planned.start_many([()] * 30)
        sql("VACUUM ANALYZE")
        for _ in range(7):  # By now it keeps its plans.
            life_cycle(own)
    load("SUCCESS", "ended")
    if statistics == "of history alone":
        sql("ANALYZE")
    load("SUSPENDED", "suspended", "'default'", wake="dbos_now() + 86400000 + n")
    load("ENQUEUED", "queued", "'default'")
    load("ENQUEUED", "keyed", "'keyed'", "'tenant' || n % 5000")
    if statistics == "current":
        sql("ANALYZE")
    heavy = {}
    try:
        # The second plans afresh with the server's own settings, as behind a pooler.
        for db in (own, DjangoConnection()):
            read = life_cycle(db)
            assert len(read) > 20
            heavy[type(db).__name__] = {name: n for name, n in read.items() if n > FEW}
    finally:
        own.close()
    assert not any(heavy.values()), str(heavy)


@pytest.mark.parametrize("is_analyzed", [False, True])
def test_advancing_a_map_reads_few_of_its_items(transactional_db, is_analyzed):
    load("DELAYED", "m-", "'default'")
    sql(
        f"""
        UPDATE dbos_workflow_status SET call_id = 'm', parent_workflow_id = 'p',
            status = CASE WHEN n < 7000 THEN 'SUCCESS' WHEN n < 8000 THEN 'ERROR' ELSE status END,
            reason = CASE WHEN n >= 8000 THEN 'awaiting_turn' END
        FROM generate_series(1, {ROWS}) n WHERE workflow_uuid = 'm-' || n;
        INSERT INTO dbos_maps (id, workflow_uuid, name, total, concurrency, on_error)
        VALUES ('m', 'p', 'planned', {ROWS}, 5, 'hold')
        """
    )
    if is_analyzed:
        sql("ANALYZE")
    with closing(WorkerConnection("test")) as db:
        read = count_reads(db)
        for _ in range(8):  # By the end it keeps its plans.
            with db.transaction():
                pacing.nudge_idle(db)
                assert pacing.advance_all(db, ["m"]) == 1
            sql("UPDATE dbos_workflow_status SET status = 'SUCCESS' WHERE status = 'ENQUEUED'")
    assert max(read.values()) < FEW, read


def test_a_checkpoint_does_not_read_the_history_before_it(transactional_db):
    """The session plans while the history is short, and keeps that plan."""
    planned.start()
    with closing(WorkerConnection("test")) as db, db.transaction():
        backlog = waiting_work.Backlog("default", False, {})
        [claim] = Claimer(Claimant("w", "code")).claim(db, backlog, ["planned"], 1, 0).claims
        run = {"id": claim.id, "owner": claim.owner, "after": LatestCheckpoints()}
        for position in range(1, 300):
            before = db.run(READ)[0][0]
            step = checkpoints.checkpoint(position, "step", Outcome.of(1), 0, 0, None)
            assert not checkpoints.write_steps(db, [run | step])
        assert db.run(READ)[0][0] - before < 10
