"""Races between people, timeouts and operators, with real transactions and a real worker."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

from django.core.exceptions import PermissionDenied
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connections, transaction

import dbos_django as dbos
from dbos_django import inbox
from dbos_django.features.chores import chores
from dbos_django.inbox import Assignment
from dbos_django.models import WorkflowStatus
from dbos_django.worker import pruner
from tests.support.common import result, wait_until
from tests.support.inbox import YES, either, errors, prove, review


def at_once(*calls):
    barrier = threading.Barrier(len(calls))

    def run(call):
        barrier.wait()
        try:
            return call()
        except (PermissionDenied, dbos.WrongState) as refusal:
            return refusal
        finally:
            connections.close_all()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


def assigned(handle):
    return wait_until(Assignment.objects.filter(workflow_uuid=handle.id).first)


def accepted(outcome):
    return not isinstance(outcome, Exception) and outcome.is_valid()


def hurry_the_chores():
    chores[:] = [chore._replace(seconds=0.05) for chore in chores]
    pruner._FIRST_CHORES_SECONDS = 0


def test_races(transactional_db, ann, bob, eve, start_worker, tmp_path):
    start_worker(prepare=hurry_the_chores)
    for _ in range(3):
        two_answers(ann, bob, tmp_path)
        an_answer_and_a_reassignment(ann, eve)
        an_answer_and_a_deletion(ann)
    an_async_body_that_moves_on(ann, bob)
    answers_and_timeouts(ann)
    an_answer_that_commits_after_the_timeout(ann)
    WorkflowStatus.objects.all().delete()
    wait_until(lambda: not list(tmp_path.glob("media/*/*")), "the worker to delete the uploads")


def two_answers(ann, bob, tmp_path):
    assignment = assigned(handle := prove.start())

    def submit(user):
        files = {"scan": SimpleUploadedFile("a", user.username.encode())}
        return lambda: assignment.submit(user, {"amount": 1}, files)

    forms = dict(zip((ann, bob), at_once(submit(ann), submit(bob)), strict=True))
    got = result(handle)
    assert forms.pop(got.user).is_valid()
    assert [errors(form) for form in forms.values()] == [f"{got.user} has already answered this."]
    assert (tmp_path / "media" / got.data["scan"].storage_name).read_text() == got.user.username


def an_answer_and_a_reassignment(ann, eve):
    assignment = assigned(review.start(ann))
    form, refusal = at_once(lambda: assignment.submit(ann, YES), lambda: assignment.reassign(eve))
    assert accepted(form) == isinstance(refusal, dbos.WrongState)
    assert inbox.for_user(eve).filter(pk=assignment.pk).exists() == (refusal is None)


def an_answer_and_a_deletion(ann):
    assignment = assigned(handle := review.start(ann))
    form, _ = at_once(lambda: assignment.submit(ann, YES), lambda: dbos.delete(handle))
    assert errors(form) in ("", "This is no longer needed.")
    assert not Assignment.objects.filter(pk=assignment.pk).exists()


def an_async_body_that_moves_on(ann, bob):
    handle = either.start(ann, bob)
    own = Assignment.objects.filter(workflow_uuid=handle.id)
    wait_until(lambda: own.count() == 2)
    assert inbox.for_user(bob).get().submit(bob, YES).is_valid()
    wait_until(own.filter(state="dormant").exists, "the other assignment to close")
    dbos.send(handle, None, "go")
    assert result(handle) == bob


def answers_and_timeouts(ann):
    """Whoever is told that the answer counts finds it in the result, and nobody else does."""
    timeouts = random.Random(1)
    for _ in range(12):
        handle = review.start(ann, timeout=timeouts.uniform(0, 0.15), default=None, mail=False)
        counted = assigned(handle).submit(ann, YES).is_valid()
        assert counted == (result(handle) is not None)


def an_answer_that_commits_after_the_timeout(ann):
    assignment = assigned(handle := review.start(ann, timeout=1, default=None))
    with transaction.atomic():
        if not assignment.submit(ann, YES).is_valid():
            return  # The machine was too slow to answer in time.
        wait_until(lambda: "a transaction holds" in handle.why(), "the timeout to meet the lock")
    assert result(handle).user == ann
