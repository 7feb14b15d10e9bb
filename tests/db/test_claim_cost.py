"""A claim reads the same few pages of the database, however many workflows are waiting."""

from contextlib import closing, suppress

import pytest
from django.db import connection

from dbos_django.db.django_connection import DjangoConnection
from dbos_django.db.statements import Statement
from dbos_django.db.worker_connection import WorkerConnection
from dbos_django.engine.claim import Claimant
from dbos_django.features.queues import bookmarks, snapshots
from dbos_django.features.queues.claiming import Claimer

#: Reading 50,000 workflows takes more than 1,000 pages.
FEW_PAGES = 400
ROOM = 4

LIMITS = [
    {},
    {"rate_limit": [1, 60_000]},
    {"partition_concurrency": 2, "partition_rate_limit": [100, 60_000]},
]


def sql(text, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(text, parameters)


def enqueue(count, name, partition="NULL", started="NULL", priority="0"):
    """The last three are SQL, in which n counts from 1."""
    sql(
        f"""
        INSERT INTO dbos_workflow_status (
            workflow_uuid, status, queue_name, name, queue_partition_key, started_at_epoch_ms,
            priority
        )
        SELECT %s || '-' || n, 'ENQUEUED', 'q', %s, {partition}, {started}, {priority}
        FROM generate_series(1, %s) n
        """,
        name,
        name,
        count,
    )


class Undone(Exception):
    pass


def claim(db, names, limits, room=ROOM):
    """Makes one claim and rolls it back. Returns the claimed ids."""
    with suppress(Undone), db.transaction():
        (backlog,) = snapshots.snapshot(db).backlogs
        claimer = Claimer(Claimant("w", "code"))
        result = claimer.claim(db, backlog._replace(limits=limits), names, room, 0)
        raise Undone
    return [each.id for each in result.claims]


def pages_read(db, names, limits, claim=claim):
    """Returns how many pages each statement of a claim reads, as EXPLAIN counts them."""
    pages, run = {}, db.run

    def explaining(statement, /, **parameters):
        text = statement.text.partition("*/")[2]
        explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {text}"
        run(Statement("savepoint", "SAVEPOINT explained"))
        plan = run(Statement(f"explain_{statement.name}", explain), **parameters)[0][0][0]["Plan"]
        run(Statement("undo", "ROLLBACK TO explained"))
        count = plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]
        pages[statement.name] = max(pages.get(statement.name, 0), count)
        return run(statement, **parameters)

    db.run = explaining
    try:
        assert claim(db, names, limits)
    finally:
        db.run = run
    return pages


@pytest.mark.parametrize(
    "waiting",
    [
        pytest.param([(100_000, "known")], id="no partitions"),
        pytest.param([(100_000, "known", "'one'")], id="one partition"),
        pytest.param([(50_000, "known", "'one'", "1")], id="one partition, all woken"),
        pytest.param([(50_000, "unknown"), (9, "known")], id="behind an unknown name"),
        pytest.param(
            [(50_000, "unknown", "'a' || n"), (9, "known", "'z'")],
            id="behind an unknown name's partitions",
        ),
    ],
)
def test_a_claim_reads_few_pages(transactional_db, waiting):
    # Rows that other tests have rolled back stay in the indexes, and would count.
    sql("TRUNCATE dbos_workflow_status CASCADE")
    sql("ANALYZE dbos_workflow_status")
    for batch in waiting:
        enqueue(*batch)
    own = WorkerConnection("test")
    try:
        for statistics in ("of an empty table", "current"):
            if statistics == "current":
                sql("ANALYZE dbos_workflow_status")
            # Django's connection has the server's own planner settings, as behind a pooler.
            for db in (own, DjangoConnection()):
                for limits in LIMITS:
                    pages = pages_read(db, ["known", "other"], limits)
                    assert 0 < max(pages.values()) < FEW_PAGES, (statistics, db, limits, pages)
    finally:
        own.close()


@pytest.mark.parametrize("limits", [{}, {"rate_limit": [4, 60_000]}])
def test_the_order_across_names_holds_behind_an_unknown_name(db, limits):
    enqueue(3, "unknown", priority="-1")
    enqueue(3, "a", priority="2 * n")
    enqueue(3, "b", priority="2 * n - 1")
    enqueue(1, "woken", started="1", priority="9")
    taken = claim(DjangoConnection(), ["a", "b", "woken"], limits, room=5)
    assert taken == ["woken-1", "b-1", "a-1", "b-2", "a-2"]


@pytest.mark.parametrize("unknown", [0, 1], ids=["all names known", "by name"])
def test_a_bookmark_skips_what_an_old_snapshot_keeps(transactional_db, monkeypatch, unknown):
    monkeypatch.setattr(bookmarks, "_SLOW_SECONDS", -1)
    monkeypatch.setattr(bookmarks, "_MIN_SECONDS", 0)
    monkeypatch.setattr(bookmarks, "_ADVANCE_SECONDS", 0)
    sql("TRUNCATE dbos_workflow_status CASCADE")
    own, old = WorkerConnection("test"), connection.copy()
    claimer = Claimer(Claimant("w", "code"), bookmarks.BookmarkKeeper())
    names = ["known", "urgent", "woken"]

    def take(db, names, limits):
        (backlog,) = snapshots.snapshot(db).backlogs
        return [each.id for each in claimer.claim(db, backlog, names, ROOM, 0).claims]

    with closing(own), closing(old):
        old.cursor().execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        enqueue(30_030, "known")
        enqueue(unknown, "unknown")
        sql(
            "UPDATE dbos_workflow_status SET status = 'SUCCESS' "
            "WHERE name = 'known' AND substr(workflow_uuid, 7)::int <= 30000"
        )
        assert pages_read(own, names, {})["claim" + "_by_name" * unknown] > FEW_PAGES
        assert take(own, names, {})[0] == "known-30001"
        monkeypatch.setattr(bookmarks, "_MIN_SECONDS", 60)
        monkeypatch.setattr(bookmarks, "_MAX_SECONDS", 60)
        assert take(own, names, {})[0] == "known-30005"
        # A claim that finds nothing, as one for async workflows may, does not lose the bookmark.
        assert take(own, ["async"], {}) == []
        for db in (own, DjangoConnection()):
            with db.transaction():
                pages = pages_read(db, names, {}, take)
            assert max(pages.values()) < FEW_PAGES, pages

        enqueue(1, "urgent", priority="-1")
        enqueue(1, "woken", started="1", priority="9")
        sql("UPDATE dbos_workflow_status SET status = 'ENQUEUED' WHERE workflow_uuid = 'known-1'")
        assert take(own, names, {}) == ["woken-1", "urgent-1", "known-30017", "known-30018"]
        # What has entered the skipped stretch is found when the rest has run out.
        rest = [id for _ in range(4) for id in take(own, names, {})]
        assert rest == [f"known-{number}" for number in (*range(30_019, 30_031), 1)]


def test_long_names_that_begin_alike_are_told_apart(db):
    first, second, unknown = ("x" * 150 + end for end in "abc")
    for name in ("unknown", unknown, first, second):
        enqueue(1, name)
    assert claim(DjangoConnection(), [first, second], {}) == [f"{first}-1", f"{second}-1"]
