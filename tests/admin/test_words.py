"""The words of the pages and of the actions are translated, and what is stored is not."""

import re
from zoneinfo import available_timezones

import pytest
from django.utils.translation.trans_real import DjangoTranslation

import dbos_django as dbos
from dbos_django.causes import Message
from dbos_django.inspection.filters import known_names
from dbos_django.models import QueueState, Schedule, Worker
from tests.support.admin import LIST, OVERVIEW, family, log, press, ran, saga, text, url, waiter
from tests.support.admin_changes import CHANGES, fill_world
from tests.support.common import row

pytestmark = pytest.mark.django_db

#: The words that come from the tests' own objects, and the symbols of units.
DATA = """
    live failed delayed console waiter sale pay book Refused mail shipping default on off one
    elsewhere UTC latest allow skip ms min SECRET
"""


@pytest.fixture(autouse=True)
def _bracketing_language(monkeypatch):
    """Translates each message by putting brackets around it."""

    def gettext(self, message):
        return message if message.isupper() or "_FORMAT" in message else f"⟦{message}⟧"

    monkeypatch.setattr(DjangoTranslation, "gettext", gettext)
    monkeypatch.setattr(DjangoTranslation, "ngettext", lambda self, *a: f"⟦{a[a[2] != 1]}⟧")


def untranslated(page):
    words, found = text(page).partition(">")[2], 1
    while found:
        words, found = re.subn("⟦[^⟦⟧]*⟧", " ", words)
    names = " ".join([*(queue.name for queue in dbos.queues.list()), *known_names()])
    return set(re.findall("[A-Za-z]{2,}", words)) - set(re.findall(r"[A-Za-z]+", DATA + names))


def test_no_word_of_a_list_or_an_action_is_left_untranslated(admin_client):
    fill_world()
    pages = [OVERVIEW, LIST, f"{LIST}deleted/"]
    for model, id in [(QueueState, "shipping"), (Schedule, "on"), (Worker, "one")]:
        pages += [url(None, "changelist", model), url(id, model=model)]
    pages += [url(id, action, model) for model, id, action, _, _ in CHANGES]
    found = {page: words for page in pages if (words := untranslated(admin_client.get(page)))}
    assert found == {}


def test_no_word_of_a_schedules_form_is_left_untranslated(admin_client):
    fill_world()
    zones = set(re.findall("[A-Za-z]+", " ".join(available_timezones())))
    for name in ("on", "off"):
        assert untranslated(admin_client.get(url(name, "edit", Schedule))) - zones == set()


def test_no_word_of_a_workflows_or_a_functions_page_is_left_untranslated(admin_client):
    ran(family, "failed", 1), ran(saga, "saga"), ran(waiter, "live")
    pages = [url(id) for id in ("failed", "saga", "live")]
    pages += [url("live", "payload"), url(None, "functions")]
    for name in (family.name, waiter.name):
        pages += [url(None, "function", name=name), url(None, "start", name=name)]
    data = {"generations", "wait", "value", "stage", "log", "inline", "no", "money", "for"}
    for address in pages:
        page = admin_client.get(address)
        # Tracebacks and values are code.
        page.content = re.sub(r"<(pre|code)>.*?</\1>", "", page.text, flags=re.DOTALL)
        assert untranslated(page) <= data, address


def test_what_is_stored_stays_english(admin_client):
    handle = ran(waiter, "w")
    assert "⟦Waiting for ⟦a message on the topic 'go'⟧.⟧" in text(admin_client.get(LIST))
    assert handle.why() == "Waiting for a message on the topic 'go'."
    assert (row("w").detail, row("w").current_cause) == (
        "a message on the topic 'go'",
        Message("go"),
    )
    press(admin_client, url("w", "cancel"), reason="Why not?")
    assert log() == [("w", "Cancelled. Reason: Why not?")]
