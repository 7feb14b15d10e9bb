"""The rules of cancel, resume, delete and the amending and listing calls."""

from datetime import timedelta

import pytest
from django.db import connection, transaction

import dbos_django as dbos
from dbos_django import testing
from dbos_django.inspection.filters import matching
from dbos_django.models import OperationOutput, WorkflowStatus
from tests.app.models import Account
from tests.support.common import book, marks, note, row, step_names
from tests.support.lifecycle import all_ids, plant, planted, statuses

pytestmark = pytest.mark.django_db

side = dbos.Queue("management-side")
keyed = dbos.Queue("management-keyed", partition_concurrency=1)


@dbos.workflow(aliases=["management.former"])
def waits(key="waits"):
    note(key)
    return dbos.recv()


@dbos.workflow
def saga():
    dbos.compensate(book, "undone")
    return dbos.recv()


@dbos.workflow
def tree(depth):
    if depth:
        tree.start_many([(depth - 1,)] * 2)
    return dbos.recv()


def attempt(verb, *args, **kwargs):
    try:
        answer = getattr(dbos, verb)(*args, **kwargs)
    except ValueError as error:
        return f"{type(error).__name__}: {error}"
    return getattr(answer, "id", answer)


@dbos.workflow
def manager(place, verb, args, kwargs):
    dbos.recv("go")
    return {
        "body": attempt,
        "step": dbos.step(attempt),
        "transaction": dbos.transaction(attempt),
    }[place](verb, *args, **kwargs)


def manage(place, verb, *args, parent=None, **kwargs):
    handle = manager.using(id="me").start(place, verb, args, kwargs)
    WorkflowStatus.objects.filter(pk="me").update(parent_workflow_id=parent)
    dbos.send("me", None, "go")
    testing.drain()
    return handle.result(timeout=0)


PLACES = pytest.mark.parametrize("place", ["body", "step", "transaction"])


def test_cancel_returns_what_moved_and_is_a_pause_that_resume_undoes():
    handle, done = waits.start(), planted.start()
    testing.drain()
    assert dbos.cancel_many([handle.id, done.id, "missing", handle.id]) == [handle.id]
    assert dbos.cancel(handle) == []
    with pytest.raises(dbos.WorkflowCancelled):
        handle.result()
    dbos.send(dbos.resume(handle.id).id, "on")
    testing.drain()
    assert (handle.result(), len(marks("waits")), done.result()) == ("on", 1, "grown")


def test_cancel_compensates_unless_told_not_to():
    paused, undone = saga.start(), saga.start()
    testing.drain()
    dbos.cancel(paused.id, compensate=False)
    dbos.cancel(undone.id)
    testing.drain()
    assert len(marks("undone")) == 1
    with pytest.raises(dbos.WrongState, match="undoes its steps"):
        dbos.resume_many([paused.id, undone.id])
    assert paused.status() == "CANCELLED"
    assert dbos.resume(paused.id).status() == "ENQUEUED"


def test_a_tree_cancel_passes_through_ended_members_and_spares_undo_workflows():
    plant(["root"])
    plant(["ended"], {"ended": "root"}, status="SUCCESS")
    plant(["below", "apart"], {"below": "ended"})
    plant(["undo"], {"undo": "ended"}, name="dbos.undo")
    assert dbos.cancel("root") == ["root"]
    assert dbos.cancel("root", children=True) == ["below"]
    assert dbos.delete("root", children=True) == 4
    assert all_ids() == ["apart"]


def test_the_next_owner_of_a_deleted_id_inherits_nothing():
    tree.using(id="root").start(1)
    testing.drain()
    assert [dbos.delete("root"), dbos.delete("root")] == [1, 0]
    again = waits.using(id="root").start()
    testing.drain()
    assert step_names(again) == ["note"]
    assert dbos.cancel("root", children=True) == ["root"]
    assert statuses()["root-1"] == "SUSPENDED"


@dbos.workflow
def outlives(id):
    try:
        return dbos.handle(id).result()
    except dbos.WorkflowError as error:
        return type(error).__name__


@pytest.mark.parametrize(
    ("verb", "heard"), [(dbos.cancel, "WorkflowCancelled"), (dbos.delete, "WorkflowNotFound")]
)
def test_a_waiter_hears_of_it(verb, heard):
    target = waits.start()
    waiter = outlives.start(target.id)
    testing.drain()
    verb(target.id)
    testing.drain()
    assert waiter.result(timeout=0) == heard


def test_the_orm_deletes_through_the_engine():
    one, other = waits.start(), waits.start()
    testing.drain()
    assert row(one).delete() == (1, {"dbos_django.WorkflowStatus": 1})
    assert WorkflowStatus.objects.filter(pk=other.id).delete()[0] == 1
    assert not OperationOutput.objects.exists()


def test_resume_resets_the_deadline_and_the_crash_count_and_can_move():
    handle = waits.using(timeout=600).start()
    testing.advance(700)
    assert handle.status() == "CANCELLED"
    WorkflowStatus.objects.update(recovery_attempts=7)
    with pytest.raises(dbos.InvalidArgument, match="need a key"):
        dbos.resume(handle.id, queue=keyed)
    with pytest.raises(dbos.UnknownQueue):
        dbos.resume(handle.id, queue="nowhere")
    dbos.resume(handle.id, queue=keyed, partition=5)
    moved = row(handle)
    assert (moved.queue_name, moved.queue_partition_key) == (keyed.name, "5")
    assert moved.recovery_attempts == 0
    testing.advance(500)
    assert handle.status() == "SUSPENDED"
    testing.advance(200)
    assert handle.status() == "CANCELLED"


def test_resume_onto_a_queue_where_the_dedup_key_is_taken():
    mover = waits.using(dedup_key="k").start()
    holder = waits.using(dedup_key="k", queue=side).start()
    dbos.resume(mover.id, queue=side)
    assert waits.using(dedup_key="k", queue=side).start().id == holder.id


@pytest.mark.parametrize("status", ["SUCCESS", "ERROR"])
def test_resume_leaves_an_outcome_alone(status):
    plant(["done"], status=status)
    assert dbos.resume("done", queue=side).status() == status
    assert row("done").queue_name == "default"


@pytest.mark.parametrize("call", [dbos.resume_many, dbos.fork_many, dbos.rewind_many])
def test_one_bad_id_changes_nothing(call):
    plant(["a", "z"], status="CANCELLED")
    before = list(WorkflowStatus.objects.values())
    with pytest.raises(dbos.WorkflowNotFound, match="'missing'"):
        call(["a", "missing", "z"])
    assert list(WorkflowStatus.objects.values()) == before
    assert call([]) == []


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ("abc", "list of ids"),
        (b"abc", "list of ids"),
        (None, "list of ids"),
        ([None], "must be a string"),
        (["a", ""], "empty"),
        (Account.objects.all(), "not of Account"),
        (WorkflowStatus.objects.values_list("parent_workflow_id", flat=True), "own rows"),
    ],
    ids=range(7),
)
def test_bad_targets_are_refused(ids, message):
    plant(["a"])
    with pytest.raises(dbos.InvalidArgument, match=message):
        dbos.cancel_many(ids)
    assert statuses() == {"a": "ENQUEUED"}


@pytest.mark.parametrize("verb", ["cancel", "resume", "fork", "rewind", "delete"])
def test_a_call_rolls_back_with_the_view(verb):
    plant(["a"], status="ENQUEUED" if verb == "cancel" else "CANCELLED")
    before = statuses()
    with transaction.atomic():
        getattr(dbos, verb)("a")
        assert statuses() != before
        transaction.set_rollback(True)
    assert statuses() == before


@PLACES
@pytest.mark.parametrize("verb", ["cancel", "resume", "rewind", "delete"])
@pytest.mark.parametrize("bulk", [False, True])
def test_a_self_target_is_refused(place, verb, bulk):
    plant(["other"], status="DELAYED" if verb == "cancel" else "CANCELLED")
    before = row("other").status
    said = manage(place, f"{verb}_many", ["other", "me"]) if bulk else manage(place, verb, "me")
    assert said.startswith(f"SelfTarget: The workflow 'me' cannot {verb} 'me'")
    assert statuses() == {"other": before, "me": "SUCCESS"}


@PLACES
@pytest.mark.parametrize("verb", ["cancel_many", "delete_many"])
def test_a_tree_that_holds_the_caller_is_refused(place, verb):
    others = [f"other-{n}" for n in range(30)]
    plant([*others, "root", "middle"], {"middle": "root"}, status="DELAYED")
    said = manage(place, verb, [*others, "root"], children=True, parent="middle")
    assert said.startswith("SelfTarget: The workflow 'me' cannot")
    assert "'root', whose tree holds it" in said
    assert statuses() == dict.fromkeys([*others, "root", "middle"], "DELAYED") | {"me": "SUCCESS"}


def test_a_fork_replays_the_recorded_refusal():
    said = manage("body", "cancel", "me")
    fork = dbos.fork("me", 3)
    testing.drain()
    assert fork.result(timeout=0) == said
    assert isinstance(fork.steps()[1].error, dbos.SelfTarget)


@PLACES
def test_a_workflow_can_cancel_its_childs_tree_and_its_parent_alone(place):
    plant(["child", "grandchild"], {"child": "me", "grandchild": "child"}, status="DELAYED")
    assert manage(place, "cancel", "child", children=True) == ["child", "grandchild"]
    dbos.delete("me")
    plant(["parent"], status="DELAYED")
    assert manage(place, "cancel", "parent", parent="parent") == ["parent"]


@dbos.workflow
def janitor():
    victims = WorkflowStatus.objects.filter(name=waits.name)
    listed = [info.id for info in dbos.list_workflows(name=waits)]
    seen = [step.function_name for step in dbos.handle(listed[0]).steps()]
    dbos.set_attributes(listed[0], {"seen": True})
    answers = [listed, seen, dbos.cancel_many(victims), dbos.delete_many(victims)]
    dbos.recv()
    return answers


def test_a_replay_has_the_recorded_answers_and_repeats_no_effect():
    waits.using(id="first").start()
    testing.drain()
    handle = janitor.start()
    testing.drain()
    waits.using(id="second").start()
    dbos.send(handle.id, None)
    testing.drain()
    assert handle.result() == [["first"], ["note"], ["first"], 1]
    assert statuses()["second"] == "SUSPENDED"


@dbos.workflow
async def async_manager(id):
    await dbos.acancel(id)
    fork = await dbos.afork(id)
    await dbos.arewind(id)
    await dbos.aresume(id)
    await dbos.aset_attributes(fork, {"a": 1})
    listed = await dbos.alist_workflows(attributes={"a": 1})
    return [info.forked_from for info in listed], await dbos.adelete_many([id, fork])


def test_the_async_forms():
    plant(["target"], status="DELAYED")
    assert testing.run(async_manager, "target") == (["target"], 2)


def test_set_attributes():
    handle = waits.using(attributes={"a": 1, "b": {"x": 1}}).start()
    dbos.set_attributes(handle.id, {"b": {"y": 2}}, merge=True)
    assert row(handle).attributes == {"a": 1, "b": {"y": 2}}
    dbos.set_attributes(handle.id, {"c": None})
    assert row(handle).attributes == {"c": None}
    dbos.set_attributes(handle.id, None)
    assert WorkflowStatus.objects.filter(attributes__isnull=True).count() == 1
    with pytest.raises(dbos.WorkflowNotFound):
        dbos.set_attributes("missing", {})
    with pytest.raises(dbos.InvalidArgument, match="attributes"):
        dbos.set_attributes(handle.id, {"a": object()})


def test_set_delay_moves_only_a_delayed_workflow():
    handle = planted.using(delay=10).start()
    assert dbos.set_delay(handle.id, testing.now() + timedelta(hours=1))
    testing.advance(3000)
    assert handle.status() == "DELAYED"
    assert dbos.set_delay(handle.id, 0)
    testing.advance(0.001)
    assert handle.status() == "SUCCESS"
    assert [dbos.set_delay(handle.id, 5), dbos.set_delay("missing", 5)] == [False, False]


def test_list_workflows_leaves_out_other_applications(settings):
    for app_name in (None, "theirs", "ours"):
        settings.DBOS = {"APP_NAME": app_name}
        planted.using(id=str(app_name)).start()
    assert [info.id for info in dbos.list_workflows()] == ["None", "ours"]


def test_list_workflows_filters():
    account = Account.objects.create(name="a")
    planted.using(id="a_1", attributes={"n": 1, "m": 2}).start()
    testing.drain()
    testing.advance(10)
    moment = testing.now()
    testing.advance(10)
    waits.using(id="ab2", queue=side, subject=account).start()
    dbos.fork("a_1", new_id="c", version="v2")
    plant(["d"], {"d": "c"}, name="management.former")
    for filters, expected in [
        ({}, "a_1 ab2 c d"),
        ({"limit": 2, "offset": 1}, "ab2 c"),
        ({"limit": 1, "newest_first": True}, "d"),
        ({"ids": ["d", "a_1"]}, "a_1 d"),
        ({"ids": []}, ""),
        ({"id_prefix": "a_"}, "a_1"),
        ({"status": "success"}, "a_1"),
        ({"status": [dbos.Status.ENQUEUED], "name": "planted"}, "c"),
        ({"name": waits}, "ab2 d"),
        ({"queue": side}, "ab2"),
        ({"version": "v2"}, "c"),
        ({"parent": "c"}, "d"),
        ({"forked_from": "a_1"}, "c"),
        ({"attributes": {"n": 1}}, "a_1 c"),
        ({"subject": account}, "ab2"),
        ({"subject": [Account(pk=0), account]}, "ab2"),
        ({"subject": []}, ""),
        ({"id_prefix": "%"}, ""),
        ({"ids": ["d", "'\"{,}\\", "NULL"]}, "d"),
        ({"created_after": moment}, "ab2 c d"),
        ({"created_before": moment}, "a_1"),
        ({"completed_before": moment}, "a_1"),
        ({"completed_after": moment}, ""),
    ]:
        assert [info.id for info in dbos.list_workflows(**filters)] == expected.split(), filters
        if not filters.keys() & {"limit", "offset"}:  # The command's queryset agrees.
            assert sorted(matching(filters).values_list("pk", flat=True)) == sorted(
                expected.split()
            )
    assert [info.attributes for info in dbos.list_workflows(limit=2)] == [{"n": 1, "m": 2}, None]
    assert dbos.list_workflows(limit=0) == []
    for filters in [{"state": "x"}, {"status": "done"}, {"limit": -1}, {"created_after": "today"}]:
        with pytest.raises(dbos.InvalidArgument):
            dbos.list_workflows(**filters)


def sequential_reads():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT sum(seq_tup_read) FROM pg_stat_xact_user_tables WHERE relname LIKE 'dbos%'"
        )
        return cursor.fetchone()[0]


@pytest.mark.parametrize("verb", ["cancel", "delete", "fork", "resume", "rewind"])
def test_bulk_calls_scan_no_table_and_take_no_round_trip_for_each_workflow(
    verb, django_assert_max_num_queries
):
    ids = [str(n) for n in range(300)]
    plant(ids, dict.fromkeys(ids[1:], "0"), status="CANCELLED" if verb == "rewind" else "ENQUEUED")
    with connection.cursor() as cursor:
        before = sequential_reads()
        with django_assert_max_num_queries(20):
            if verb in ("cancel", "delete"):
                getattr(dbos, verb)("0", children=True)
            else:
                getattr(dbos, f"{verb}_many")(ids)
        assert sequential_reads() == before
        cursor.execute("SHOW enable_seqscan")
        assert cursor.fetchone() == ("on",)
