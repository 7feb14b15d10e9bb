"""Adds and deletes documents, and checks that a real worker does what Wagtail has put off."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import django
from django.core.files.base import ContentFile
from django.core.management import call_command
from django.db import transaction

import dbos_django as dbos

django.setup()

from wagtail.documents.models import Document  # noqa: E402
from wagtail.models import Collection, ReferenceIndex  # noqa: E402
from wagtail.search.backends import get_search_backend  # noqa: E402


def add(title):
    return Document.objects.create(title=title, file=ContentFile(b"text", name=f"{title}.txt"))


def search(word):
    return list(get_search_backend().search(word, Document))


def run_tasks():
    subprocess.run([sys.executable, "-m", "django", "runworkflows", "--burst"], check=True)


call_command("migrate", run_syncdb=True, verbosity=0)
root = Collection.add_root(name="Root")

with suppress(KeyError), transaction.atomic():
    before = len(dbos.list_workflows())
    add("draft")
    assert len(dbos.list_workflows()) > before
    raise KeyError
assert len(dbos.list_workflows()) == before

report, old = add("report"), add("old")
assert not search("report")
run_tasks()
assert search("report") == [report]
assert ReferenceIndex.get_references_to(root).count() == 2

file = Path(old.file.path)
old.delete()
assert file.exists()
run_tasks()
assert not file.exists()
assert {workflow.status for workflow in dbos.list_workflows()} == {"SUCCESS"}
