"""An assignment is open exactly while its workflow waits for it, with or without a worker."""

import asyncio
import sys
from unittest.mock import patch

import pytest
from django import forms
from django.db import connection

import dbos_django as dbos
from dbos_django import inbox, testing
from dbos_django.db import clock
from dbos_django.db.django_connection import DjangoConnection
from dbos_django.inbox import Assignment
from dbos_django.inbox.testing import answer
from dbos_django.models import WorkflowStatus
from tests.app.models import Account
from tests.support.common import row
from tests.support.inbox import DAY, YES, Verdict, either, errors, review, titles, waiting

pytestmark = pytest.mark.django_db


def skip_with_no_worker(days):
    db = DjangoConnection()
    clock.move_to(db, clock.now(db) + days * 86_400_000)


def set_status_by_sql(handle):
    with connection.cursor() as cursor:
        cursor.execute("UPDATE dbos_workflow_status SET status = 'CANCELLED'")


@pytest.mark.parametrize(
    "stop", [dbos.cancel, dbos.delete, set_status_by_sql, lambda handle: skip_with_no_worker(3)]
)
def test_it_closes_at_once_when_its_workflow_is_stopped(ann, mailoutbox, stop):
    handle = waiting(review.using(timeout=2 * DAY), remind_every=DAY)
    assignment = inbox.for_user(ann).get()
    stop(handle)
    assert titles(ann) == []
    assert errors(assignment.submit(ann, YES)) == "This is no longer needed."
    testing.advance(5 * DAY)
    assert len(mailoutbox) == 1


def test_the_timeout_holds_with_no_worker_and_an_answer_in_time_still_counts(ann):
    answered, ignored = (waiting(review, ann, title, timeout=DAY) for title in "ab")
    inbox.for_user(ann).get(title="a").submit(ann, YES)
    skip_with_no_worker(2)
    assert titles(ann) == []
    testing.drain()
    assert answered.result().user == ann
    with pytest.raises(dbos.WaitTimeout, match="a person to answer"):
        ignored.result()


@pytest.mark.parametrize("is_tidied", [False, True])
def test_a_resume_reopens_the_same_assignment(ann, is_tidied):
    handle = waiting()
    before = inbox.for_user(ann).get()
    dbos.cancel(handle)
    if is_tidied:
        testing.drain()
        assert Assignment.objects.get().state == "dormant"
    dbos.resume(handle)
    assert answer(ann, YES) == before
    assert handle.result().user == ann


def test_a_rewind_closes_it_and_asks_again(ann, bob):
    handle = waiting()
    old = inbox.for_user(ann).get()
    dbos.cancel(handle)
    dbos.rewind(handle)
    assert titles(ann) == []
    testing.drain()
    assert errors(old.submit(ann, YES)) == "This is no longer needed."
    answer(ann, YES)

    dbos.rewind(handle)
    answer(bob, YES)
    assert handle.result().user == bob
    states = Assignment.objects.values_list("state", flat=True)
    assert sorted(states) == ["answered", "answered", "replaced"]


def test_a_fork_asks_for_itself_unless_it_reuses_the_answer(ann, bob):
    handle = waiting()
    early = dbos.fork(handle)
    testing.drain()
    for user, workflow in [(ann, handle), (bob, early)]:
        inbox.for_user(user).get(workflow_uuid=workflow.id).submit(user, YES)
    testing.drain()
    late = dbos.fork(handle, from_step=2)
    testing.drain()
    assert [each.result().user for each in (handle, early, late)] == [ann, bob, ann]


def test_a_retry_after_a_timeout_asks_again_with_new_time(ann):
    handle = waiting(timeout=DAY)
    testing.advance(DAY)
    dbos.retry(handle)
    answer(ann, YES)
    assert handle.result().user == ann


@dbos.workflow
def rounds(verdicts):
    if len(verdicts) == 2:
        return verdicts
    got = inbox.assign(Verdict, "reviewers", f"Round {len(verdicts)}")
    return dbos.continue_as_new([*verdicts, got.data["verdict"]])


def test_each_round_of_continue_as_new_gets_its_own_answer(ann):
    handle = rounds.start([])
    answer(ann, YES, title="Round 0")
    answer(ann, {"verdict": "no"}, title="Round 1")
    assert handle.result() == ["yes", "no"]


def test_a_task_that_is_cancelled_closes_its_assignment(ann, bob):
    handle = waiting(either, ann, bob)
    bobs = inbox.for_user(bob).get()
    answer(ann, YES)
    assert titles(bob) == []
    assert Assignment.objects.get(pk=bobs.pk).state == "dormant"

    Assignment.objects.filter(pk=bobs.pk).update(state="open")  # As if a crash had lost that write.
    assert errors(bobs.submit(bob, YES)) == "This is no longer needed."
    dbos.send(handle, None, "go")
    testing.drain()
    assert handle.result() == ann
    assert titles(bob) == []


@dbos.workflow
async def impatient():
    async with asyncio.timeout(DAY.total_seconds()):
        return (await inbox.aassign(Verdict, "reviewers", "Hurry")).user


def test_an_asyncio_timeout_closes_it_and_a_retry_opens_it(ann):
    handle = waiting(impatient)
    testing.advance(2 * DAY)
    assert (row(handle).status, titles(ann)) == ("ERROR", [])
    dbos.retry(handle)
    answer(ann, YES)
    assert handle.result() == ann


def test_an_accepted_answer_beats_a_timer_that_the_body_has_not_handled(ann):
    handle = waiting(impatient)
    skip_with_no_worker(2)
    assert inbox.for_user(ann).get().submit(ann, YES).is_valid()
    testing.drain()
    assert handle.result() == ann


def test_an_assignment_that_a_failover_has_lost_is_made_again(ann):
    def lose_it(wait, db):
        patcher.stop()
        with connection.cursor() as cursor:
            cursor.execute("DELETE FROM dbos_inbox_assignments; DELETE FROM dbos_step_attempts")
        return wait.probe(db)

    patcher = patch("dbos_django.inbox.assigning._AnswerWait.probe", lose_it)
    patcher.start()
    handle = waiting()
    assert row(handle).claims == 2
    answer(ann, YES)
    assert handle.result().user == ann


def test_a_deploy_that_removes_the_call_closes_it(ann):
    asks = [True]

    @dbos.workflow
    def changing():
        inbox.assign(Verdict, "reviewers", "Old") if asks else dbos.uuid()
        dbos.recv("go")

    handle = waiting(changing)
    asks.clear()
    dbos.resume(handle)
    testing.drain()
    assert titles(ann) == []


def test_a_deploy_that_swaps_two_open_calls_blocks_the_workflow(ann):
    order = ["a", "b"]

    @dbos.workflow
    async def both():
        return await asyncio.gather(*(inbox.aassign(Verdict, "reviewers", t) for t in order))

    handle = waiting(both)
    order.reverse()
    answer(ann, YES, title="a")
    assert "would get another's result" in handle.why()


class Renamed(forms.Form):
    reason = forms.CharField()


def test_a_form_that_a_deploy_has_renamed_is_found_again(ann, client, monkeypatch):
    module = sys.modules[__name__]
    monkeypatch.setattr(module, "Old", type("Old", (Renamed,), {"__module__": __name__}), False)

    @dbos.workflow
    def renaming():
        return inbox.assign(getattr(module, "Old", Renamed), "reviewers", "Why?").data

    handle = waiting(renaming)
    monkeypatch.delattr(module, "Old")
    client.force_login(ann)
    page = client.get(f"/tasks/{inbox.for_user(ann).get().pk}/")
    assert b"try again in a minute" in page.content
    answer(ann, {"reason": "because"})
    assert handle.result() == {"reason": "because"}


def test_erasure_deletes_the_assignments_and_their_mail_jobs(ann):
    account = Account.objects.create(name="a")
    waiting(review.using(subject=account))
    WorkflowStatus.objects.about(account).delete()
    assert not Assignment.objects.exists()
    assert not WorkflowStatus.objects.exists()
