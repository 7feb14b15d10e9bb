import itertools

import pytest
from django import forms
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management import call_command
from django.db import models, transaction

import dbos_django as dbos
from dbos_django import inbox, testing
from dbos_django.inbox import Assignment
from dbos_django.inbox.models import Folder
from dbos_django.inbox.testing import answer
from dbos_django.models import WorkflowStatus
from tests.support.inbox import DAY, prove, waiting

pytestmark = pytest.mark.django_db


@pytest.fixture
def stored(tmp_path):
    return lambda: sorted(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def scan(content=b"proof"):
    return {"scan": SimpleUploadedFile("my passport.html", content, "text/html")}


def test_a_file_is_stored_under_a_secret_name_and_can_be_read_and_copied(ann, stored):
    handle = waiting(prove)
    assignment = answer(ann, {"amount": 1}, scan())
    upload = handle.result().data["scan"]
    assert (upload.name, upload.size, upload.content_type) == ("my passport.html", 5, "text/html")
    for revealing in ("passport", "html", assignment.pk.hex, str(assignment.pk)):
        assert revealing not in upload.storage_name
    for _ in range(2):
        with upload.open() as file:
            assert file.read() == b"proof"

    field = models.FileField(upload_to="kept")
    with upload:
        field.storage.save(field.generate_filename(None, upload.name), upload)
    dbos.delete(handle)
    testing.drain()
    assert stored() == [b"proof"]


def test_only_the_winning_answer_leaves_a_file(ann, bob, stored):
    waiting(prove)
    assignment = inbox.for_user(ann).get()
    assignment.submit(bob, {"amount": "x"}, scan(b"invalid"))
    assert stored() == []
    with transaction.atomic():
        assignment.submit(bob, {"amount": 1}, scan(b"rolled back"))
        transaction.set_rollback(True)
    assignment.submit(ann, {"amount": 1}, scan(b"first"))
    assignment.submit(bob, {"amount": 1}, scan(b"second"))
    assert stored() == [b"first"]


def test_retention_deletes_even_the_file_of_an_answer_that_rolled_back(ann, stored):
    handle = waiting(prove)
    with transaction.atomic():
        inbox.for_user(ann).get().submit(ann, {"amount": 1}, scan())
        transaction.set_rollback(True)
    dbos.cancel(handle)
    testing.advance(2 * DAY)
    assert stored() == [b"proof"]
    call_command("workflows", "prune", "--older-than", "1d")
    assert (stored(), Assignment.objects.count(), Folder.objects.count()) == ([], 0, 0)


def test_a_file_stays_while_a_fork_has_the_answer(ann, stored):
    handle = waiting(prove)
    answer(ann, {"amount": 1}, scan())
    for each in [handle, dbos.fork(handle, from_step=2), dbos.fork(handle, from_step=2)]:
        testing.drain()
        assert stored() == [b"proof"]
        dbos.delete(each)
    testing.drain()
    assert stored() == []


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_file_stays_until_the_last_of_a_chain_of_forks_is_deleted(ann, stored, order):
    chain = [waiting(prove)]
    answer(ann, {"amount": 1}, scan())
    for _ in range(2):
        chain.append(dbos.fork(chain[-1], from_step=2))
    for index in order:
        testing.drain()
        assert stored() == [b"proof"]
        dbos.delete(chain[index])
    testing.drain()
    assert (stored(), Folder.objects.count()) == ([], 0)


def test_redaction_removes_the_answer_and_its_file_and_keeps_who_gave_it(ann, stored, client):
    handle = waiting(prove)
    given = answer(ann, {"amount": 1}, scan())
    dbos.fork(handle, from_step=2)
    testing.drain()
    assert WorkflowStatus.objects.filter(pk=handle.id).redact() == (2, [])
    testing.drain()
    assert (stored(), Folder.objects.count()) == ([], 0)
    kept = Assignment.objects.get()
    assert (kept.title, kept.outcome()) == ("(redacted)", "ann has already answered this.")
    assert "passport" not in str(vars(kept))
    client.force_login(ann)
    assert "ann has already answered" in client.get(f"/tasks/{given.pk}/").text


class Added(forms.Form):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.fields["scan"] = forms.FileField()


def test_a_field_that_the_form_adds_and_a_storage_of_its_own(ann, stored, settings, tmp_path):
    private = {**settings.STORAGES["default"], "OPTIONS": {"location": tmp_path / "private"}}
    settings.STORAGES = {**settings.STORAGES, "dbos_inbox": private}

    @dbos.workflow
    def add():
        return dbos.step(lambda file: b"".join(file.chunks()), name="read")(
            inbox.assign(Added, "reviewers", "Add").data["scan"]
        )

    handle = waiting(add)
    answer(ann, {}, scan())
    assert handle.result() == b"proof"
    assert [path.name for path in tmp_path.iterdir()] == ["private"]
    dbos.delete(handle)
    testing.drain()
    assert stored() == []
