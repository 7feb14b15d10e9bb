"""Fork and rewind: where they cut, and what they copy or revert."""

from datetime import timedelta

import pytest

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import WorkflowStatus
from tests.app.models import Account
from tests.support.common import book, mark, marks, note, row, step_names
from tests.support.lifecycle import all_ids, statuses

pytestmark = pytest.mark.django_db

lane = dbos.Queue("reruns-lane", partition_concurrency=1)
BOTH = pytest.mark.parametrize("rerun", [dbos.fork, dbos.rewind])


@dbos.step(name="work")
def work(n, fails=False):
    mark("ran", n)
    if fails:
        raise ConnectionError(n)


@dbos.workflow
def course(failing=()):
    for n in range(1, 6):
        try:
            note("ran", n) if n in (1, 3) else work(n, n in failing)
        except ConnectionError:
            continue


def reran(start):
    before = len(marks("ran"))
    handles = start()
    testing.drain()
    assert {h.status() for h in (handles if isinstance(handles, list) else [handles])} == {
        "SUCCESS"
    }
    return marks("ran")[before:]


@BOTH
@pytest.mark.parametrize(
    ("failing", "from_step", "again"),
    [
        ([], 1, [1, 2, 3, 4, 5]),
        ([], 4, [4, 5]),
        ([], 99, []),
        ([], "note", [3, 4, 5]),
        ([2, 4], dbos.LAST_FAILURE, [4, 5]),
        ([], dbos.LAST_FAILURE, [5]),
        ([2], dbos.LAST_STEP, [5]),
    ],
)
def test_the_cut(rerun, failing, from_step, again):
    source = course.start(failing)
    testing.drain()
    assert reran(lambda: rerun(source.id, from_step)) == again


@pytest.mark.parametrize("rerun", [dbos.fork_many, dbos.rewind_many])
def test_the_cut_is_found_for_each_source(rerun):
    sources = [course.start([2]), course.start([4]), course.using(delay=99).start()]
    testing.drain()
    dbos.cancel(sources[2])
    assert reran(lambda: rerun(sources, dbos.LAST_FAILURE)) == [2, 3, 4, 5, 4, 5, 1, 2, 3, 4, 5]


@BOTH
@pytest.mark.parametrize("from_step", [0, -1, True, 1.5, None, "", "no such step"])
def test_a_bad_cut_changes_nothing(rerun, from_step):
    source = course.start()
    testing.drain()
    with pytest.raises(dbos.InvalidArgument):
        rerun(source.id, from_step)
    assert statuses() == {source.id: "SUCCESS"}
    assert len(source.steps()) == 5


def test_what_a_fork_inherits_and_what_it_can_change():
    account = Account.objects.create(name="a")
    options = {"queue": lane, "partition": "p", "priority": 3, "attributes": {"a": 1}}
    source = course.using(subject=account, dedup_key="k", timeout=60, **options).start([2])
    WorkflowStatus.objects.update(application_version="v1")

    def facts(handle):
        r = row(handle)
        return r.queue_name, r.queue_partition_key, r.application_version, r.workflow_timeout_ms

    fork = dbos.fork(source.id)
    assert facts(fork) == (lane.name, "p", "v1", None)
    assert (row(fork).attributes, row(fork).priority) == ({"a": 1}, 3)
    assert (row(fork).forked_from, row(source).was_forked_from) == (source.id, True)
    assert WorkflowStatus.objects.about(account).count() == 2
    other = dbos.fork(source.id, new_id="x", queue="default", partition=7, version="v2", timeout=5)
    assert (other.id, facts(other)) == ("x", ("default", "7", "v2", 5000))


def test_ids_for_forks_must_be_free_and_enough():
    for id in "ab":
        course.using(id=id).start()
    with pytest.raises(dbos.WorkflowExists, match="'b' is taken"):
        dbos.fork_many(["a", "b"], new_ids=["c", "b"])
    for new_ids in (["c"], ["c", "c"], "cd"):
        with pytest.raises(dbos.InvalidArgument, match="new_ids"):
            dbos.fork_many(["a", "b"], new_ids=new_ids)
    assert all_ids() == ["a", "b"]
    assert [row(h).forked_from for h in dbos.fork_many(["b", "a"], new_ids=["c", "d"])] == [
        "b",
        "a",
    ]


@dbos.step
def key():
    return dbos.current().idempotency_key


@dbos.workflow
def keyed():
    return key()


@BOTH
@pytest.mark.parametrize("keep_keys", [False, True])
def test_idempotency_keys_are_renewed_unless_kept(rerun, keep_keys):
    source = keyed.start()
    testing.drain()
    first = source.result()
    again = rerun(source.id, keep_keys=keep_keys)
    testing.drain()
    assert (again.result() == first) is keep_keys


@dbos.workflow
def publisher():
    dbos.set_event("stage", "early")  # 1
    dbos.write_stream("log", "early")  # 2
    first = dbos.recv()  # 3
    second = dbos.recv()  # 4
    dbos.set_event("stage", "late")  # 5
    dbos.set_event("only late", 1)  # 6
    dbos.write_stream("log", "late")  # 7
    dbos.close_stream("log")  # 8
    return [first, second, dbos.recv(), dbos.recv(timeout=0, default="no more")]


@pytest.fixture
def published():
    source = publisher.start()
    dbos.send(source.id, "one", idempotency_key="1")
    dbos.send(source.id, "two", idempotency_key="2")
    testing.drain()
    dbos.send(source.id, "unread")
    dbos.cancel(source.id)
    return source


def test_a_fork_copies_what_came_before_the_cut_and_the_messages_after_it(published):
    fork = dbos.fork(published.id, 4)
    progress = fork.progress("log")
    assert (progress.events, progress.values) == ({"stage": "early"}, ["early"])
    assert len(fork.steps()) == 3
    for known in "12":
        dbos.send(fork.id, "repeated", idempotency_key=known)
    testing.drain()
    assert fork.result() == ["one", "two", "unread", "no more"]
    assert list(dbos.read_stream(fork.id, "log")) == ["early", "late"]
    assert published.progress("log").events == {"stage": "late", "only late": 1}
    assert (published.status(), len(published.steps())) == ("CANCELLED", 8)
    assert testing.run(reads, dbos.fork(fork.id).id) == fork.result()


@dbos.workflow
def reads(id):
    return dbos.handle(id).result()


def test_a_rewind_reverts_events_returns_messages_and_reopens_streams(published):
    assert dbos.rewind(published.id, 4).id == published.id
    assert published.progress().events == {"stage": "early"}
    assert (published.status(), len(published.steps())) == ("ENQUEUED", 3)
    testing.drain()
    assert published.result() == ["one", "two", "unread", "no more"]
    assert list(dbos.read_stream(published.id, "log")) == ["early", "late", "late"]


def test_a_rewind_from_past_a_close_leaves_the_stream_closed(published):
    dbos.rewind(published.id, 9)
    assert list(dbos.read_stream(published.id, "log", timeout=0)) == ["early", "late"]


def test_only_an_ended_workflow_can_be_rewound():
    done, live = course.start(), publisher.start()
    testing.drain()
    with pytest.raises(dbos.WrongState, match="Cancel it first"):
        dbos.rewind_many([done, live])
    assert done.status() == "SUCCESS"


@dbos.step(retries=2, retry_delay=100)
def hopeless():
    mark("attempt", dbos.current().attempt)
    raise ConnectionError


@dbos.workflow
def fails():
    hopeless()


@BOTH
def test_a_step_that_runs_again_has_all_its_attempts(rerun):
    source = fails.start()
    testing.advance(1000)
    again = rerun(source.id, dbos.LAST_FAILURE)
    assert (row(again).error_type, row(again).output_rows.count()) == (None, 0)
    testing.advance(1000)
    assert (marks("attempt"), again.status()) == ([1, 2, 3] * 2, "ERROR")


def test_a_rewind_with_a_deadline_drops_the_old_timeout():
    handle = publisher.using(timeout=60).start()
    testing.advance(120)
    dbos.rewind(handle.id, timeout=testing.now() + timedelta(hours=1))
    testing.advance(3000)
    assert handle.status() == "SUSPENDED"
    testing.advance(601)
    assert handle.status() == "CANCELLED"


@dbos.workflow
def idle(breeds=False, stays=True):
    if breeds:
        idle.start()
    if stays:
        dbos.recv()


@dbos.workflow
def parent():
    early = idle.start()  # 1
    quick = idle.start(breeds=True, stays=False)  # 2
    dbos.select(quick, early)  # 3
    dbos.resume(early)  # 4
    return idle.start(breeds=True).id  # 5


def test_a_rewind_cancels_only_the_children_started_from_the_cut_on():
    handle = parent.using(id="p").start()
    testing.drain()
    dbos.rewind("p", 3)
    assert [id for id in all_ids() if row(id).status == "CANCELLED"] == ["p-5", "p-5-1"]
    testing.drain()
    assert handle.result().startswith("p-5-")
    assert row(handle.result()).status == "SUSPENDED"


def test_a_fork_shares_earlier_children_and_its_rewind_spares_them():
    parent.using(id="p").start()
    testing.drain()
    fork = dbos.fork("p", 5, new_id="f")
    testing.drain()
    assert [step.child_workflow_id for step in fork.steps()][::4] == ["p-1", "f-5"]
    dbos.rewind("f")
    assert (row("p-1").status, row("f-5").status) == ("SUSPENDED", "CANCELLED")


@dbos.workflow
def rewinds(id):
    try:
        dbos.recv()
        dbos.rewind(id)
    except dbos.SelfTarget as error:
        return str(error)


@dbos.workflow
def starts_its_rewinder():
    rewinds.start(dbos.current().workflow_id)


def test_a_child_cannot_make_the_rewind_that_would_cancel_it():
    starts_its_rewinder.using(id="p").start()
    testing.drain()
    dbos.send("p-1", None)
    testing.drain()
    assert dbos.handle("p-1").result().startswith("The workflow 'p-1' cannot rewind 'p'")
    assert statuses() == {"p": "SUCCESS", "p-1": "SUCCESS"}


@dbos.workflow
def saga():
    note("look")  # 1
    dbos.compensate(book, "refund")  # 2
    book("charge")  # 3
    dbos.recv()  # 4


@BOTH
def test_an_undone_step_is_never_reused(rerun):
    source = saga.start()
    testing.drain()
    dbos.cancel(source.id)
    with pytest.raises(dbos.WrongState, match="still running"):
        dbos.rewind(source.id)
    testing.drain()
    with pytest.raises(dbos.WrongState, match="would reuse step 3"):
        rerun(source.id, 4)
    again = rerun(source.id, 3)
    testing.drain()
    assert step_names(again) == ["note", "DBOS.compensate", "book"]
    dbos.cancel(again.id)
    testing.drain()
    assert [len(marks(key)) for key in ("look", "charge", "refund")] == [1, 2, 2]
