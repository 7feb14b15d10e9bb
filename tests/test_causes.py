"""Each cause survives its two columns, and reads as words."""

import pytest

from dbos_django import causes
from dbos_django.causes import Cause
from dbos_django.models import WorkflowStatus

EXAMPLES = {
    causes.Described("anything {at} all"): "anything {at} all",
    causes.Timer(): "a timer",
    causes.NextAttempt("charge", 2): "attempt 2 of the step charge",
    causes.RunningStep(): "a step",
    causes.EndOfHistory(): "the end of its history",
    causes.Message(None): "a message",
    causes.Message("it's {odd}"): 'a message on the topic "it\'s {odd}"',
    causes.Person(): "a person to answer a form",
    causes.Answer("a", "price"): "the answer of 'a' to the request 'price'",
    causes.Event("a", "paid"): "the event 'paid' of 'a'",
    causes.StreamValue("a", "log", 3): "value 3 of the stream 'log' of 'a'",
    causes.RemoteDatabase("billing", "DiskFull"): (
        "the database 'billing' of a DBOS application to recover (DiskFull)"
    ),
    causes.Start("a"): "the workflow 'a' to be started",
    causes.Results("a", 1): "the result of 'a'",
    causes.Results("a", 2000): "2,000 workflows",
    causes.Results("a", 2, needs_all=False): "one of 2 workflows",
    causes.QueuedStep("pay", "a"): "the step pay, which runs on a queue as 'a'",
    causes.MapItems("pay", 1, holds=False): "the map of pay over 1 item",
    causes.MapItems("pay", 2000, holds=True): (
        "the map of pay over 2,000 items, of which any that fail must be retried or cancelled"
    ),
    causes.Several((causes.Timer(), causes.Message(None)), False): "a timer or a message",
    causes.Several(
        (causes.Several((causes.Timer(), causes.RunningStep()), False), causes.Message(None)),
        needs_all=True,
        more=3,
    ): "a timer or a step, and a message, and 3 more",
    causes.Diverged(2, "pay", "ship"): "diverges at step 2: recorded pay, now ship",
    causes.CallMoved(1, "pay", 3, 1): (
        "diverges at step 1: the call of pay that was recorded as step 3 is now step 1, so a "
        "call would get another's result"
    ),
    causes.Unreadable("step 1", "No class."): "cannot read step 1: No class.",
    causes.Bug("KeyError", "pay"): "raised KeyError in the step pay",
    causes.Bug("KeyError", None): "raised KeyError in its body",
    causes.Outage("DiskFull"): "met trouble with the database (DiskFull)",
    causes.RowLocked(): "needs a row that a transaction holds",
    causes.MissingStep("refund"): "needs the step refund",
    causes.AttemptStillRunning(): "waits for a step that is still running",
    causes.NeedsIsolation(): "has crashed, and must run apart from others that have",
    causes.EngineError(): "met an internal error in dbos_django",
}


def read_back(**columns):
    WorkflowStatus.objects.create(workflow_uuid="w", status="SUSPENDED", **columns)
    return WorkflowStatus.objects.get(pk="w").current_cause


def test_every_kind_of_cause_has_an_example_and_its_own_code():
    kinds = Cause.__subclasses__()
    assert {type(cause) for cause in EXAMPLES} == set(kinds)
    assert len({kind.code for kind in kinds}) == len(kinds)


@pytest.mark.parametrize(("cause", "words"), EXAMPLES.items(), ids=[c.code for c in EXAMPLES])
def test_a_cause_survives_its_columns_and_reads_as_words(db, cause, words):
    stored = read_back(cause=cause.as_json(), detail=str(cause))
    assert (stored, str(stored)) == (cause, words)


@pytest.mark.parametrize(
    "stored",
    [None, {"code": "from_the_future"}, {"code": "message", "new_field": 1}, {"code": "timer"}],
    ids=["only words", "unknown code", "unknown field", "left from an earlier wait"],
)
def test_the_words_count_if_another_release_wrote_the_row(db, stored):
    assert read_back(cause=stored, detail="a message") == causes.Described("a message")


def test_a_woken_workflow_has_no_cause_although_its_code_stays_on_the_row(db):
    assert read_back(cause=causes.Timer().as_json(), detail=None) is None
