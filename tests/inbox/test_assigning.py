"""What a body can ask for, who may answer, and what the body gets."""

import base64
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync
from django import forms
from django.contrib.auth.models import AnonymousUser, Group, User
from django.core.exceptions import PermissionDenied
from django.db import transaction

import dbos_django as dbos
from dbos_django import Status, inbox, testing
from dbos_django.inbox import Assignment
from dbos_django.inbox.testing import aanswer, answer
from dbos_django.models import Notification, WakeUp
from tests.app.models import Account
from tests.support.common import note, row, step_names
from tests.support.inbox import DAY, YES, Verdict, errors, escalating, review, titles, waiting

pytestmark = pytest.mark.django_db


def test_the_first_answer_wins_and_the_second_is_told_who_gave_it(ann, bob):
    handle = waiting()
    assert row(handle).status == Status.SUSPENDED
    assert "a person to answer a form" in handle.why()
    anns, bobs = inbox.for_user(ann).get(title="Review it"), inbox.for_user(bob).get()

    invalid = bobs.submit(bob, {"verdict": "maybe"})
    assert list(invalid.errors) == ["verdict"]
    assert anns.submit(ann, YES).is_valid()
    assert errors(bobs.submit(bob, {"verdict": "no"})) == "ann has already answered this."
    assert titles(ann) == titles(bob) == []

    testing.drain()
    got = handle.result()
    assert (got.data, got.user) == ({"verdict": "yes", "note": ""}, ann)
    assert abs((got.answered_at - testing.now()).total_seconds()) < 60
    assert step_names(handle) == ["DBOS.assign"]
    assert not Notification.objects.exists()


def test_the_answer_its_record_and_the_wake_up_roll_back_together(ann):
    waiting()
    with transaction.atomic():
        assert inbox.for_user(ann).get().submit(ann, YES).is_valid()
        assert WakeUp.objects.exists()
        transaction.set_rollback(True)
    assert inbox.for_user(ann).get().answered_by is None
    assert not WakeUp.objects.exists()


def test_assignees_are_judged_when_they_look_and_when_they_answer(ann, bob, eve, reviewers):
    waiting()
    assignment = inbox.for_user(ann).get()
    ann.groups.clear()
    User.objects.filter(pk=bob.pk).update(is_active=False)
    boss = User.objects.create_superuser("boss")
    for user in (ann, bob, eve, boss, AnonymousUser()):
        assert titles(user) == []
        with pytest.raises(PermissionDenied):
            assignment.submit(user, YES)
    eve.groups.add(reviewers)
    assert assignment.submit(eve, YES).is_valid()


def test_to_takes_users_groups_and_names(ann, eve, reviewers):
    for title, to in {"a": eve, "b": reviewers, "c": [eve, "reviewers", ann]}.items():
        waiting(review, to, title)
    Group.objects.filter(pk=reviewers.pk).update(name="renamed")
    assert (titles(ann), titles(eve)) == (["b", "c"], ["a", "c"])


def test_a_timeout_lets_the_body_escalate(ann, eve):
    handle = waiting(escalating, eve)
    first = inbox.for_user(ann).get()
    testing.advance(DAY)
    assert errors(first.submit(ann, YES)) == "The time to answer this has run out."
    assert (titles(ann), titles(eve)) == ([], ["Escalated: refund 7"])
    answer(eve, {"verdict": "no"})
    assert handle.result() == ("no", eve)
    assert testing.run(review, timeout=DAY, default="nobody") == "nobody"


def test_no_crash_assigns_twice(eve):
    def states():
        return list(Assignment.objects.values_list("title", "state"))

    @dbos.workflow
    def unanswered():
        return [inbox.assign(Verdict, eve, title, DAY, mail=False, default=0) for title in "ab"]

    testing.assert_crash_safe(unanswered, observe=states)


def test_reassigning_changes_who_may_answer(ann, bob, eve):
    waiting()
    assignment = inbox.for_user(ann).get()
    assignment.reassign([eve, bob], by=ann)
    with pytest.raises(PermissionDenied):
        assignment.submit(ann, YES)
    [entry] = answer(eve, YES).reassignments
    assert entry["by"] == f"user:{ann.pk}"
    with pytest.raises(dbos.WrongState, match="eve has already answered"):
        assignment.reassign(ann)


class Transfer(forms.ModelForm):
    amount = forms.DecimalField()
    others = forms.ModelMultipleChoiceField(Account.objects.order_by("pk"))

    class Meta:
        model = Account
        fields = ["name", "parent"]

    def __init__(self, *args, limit, user, **kwargs):
        super().__init__(*args, **kwargs)
        self.fields["amount"].label = f"At most {limit}, {user}"


@dbos.workflow
def transfer(account):
    kwargs = {"instance": account, "limit": Decimal(5)}
    got = inbox.assign(Transfer, "reviewers", "Move", initial={"amount": 2}, form_kwargs=kwargs)
    with pytest.raises(dbos.UsageError, match="reads the field"):
        got.data["parent"].name  # noqa: B018
    return got.data


def test_a_model_form_with_arguments_gives_references_and_saves_nothing(ann):
    a, b = Account.objects.create(name="a"), Account.objects.create(name="b")
    handle = waiting(transfer, a)
    Account.objects.filter(pk=a.pk).update(name="since")
    form = inbox.for_user(ann).about(a).get().get_form(ann)
    assert (form["name"].initial, form["amount"].initial) == ("since", 2)
    assert form["amount"].label == "At most 5, ann"
    assert not inbox.for_user(ann).about(b)

    answer(ann, {"name": "new", "parent": b.pk, "amount": "1.50", "others": [a.pk, b.pk]})
    assert handle.result() == {
        "name": "new",
        "parent": b,
        "amount": Decimal("1.50"),
        "others": [a, b],
    }
    assert Account.objects.get(pk=a.pk).name == "since"


def local_form():
    class Local(forms.Form):
        pass

    return Local


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"form": Verdict()}, "takes a form's class"),
        ({"form": local_form()}, "top of its module"),
        ({"form": Transfer}, "missing a required .*'limit'"),
        ({"to": []}, "from 1 to 1,000"),
        ({"to": 7}, "takes a saved user"),
        ({"to": User(username="new")}, "takes a saved user"),
        ({"to": "reveiwers"}, "no group with the name 'reveiwers'"),
        ({"title": " \n"}, "title is empty"),
        ({"title": None}, "must be a string"),
        ({"remind_every": 0}, "a second or more"),
        ({"initial": {"x": object()}}, "Cannot store"),
    ],
)
def test_a_mistake_is_named_and_assigns_nothing(reviewers, change, words):
    @dbos.workflow
    def mistaken():
        inbox.assign(**{"form": Verdict, "to": "reviewers", "title": "x"} | change)

    with pytest.raises(dbos.WorkflowError, match=words):
        testing.run(mistaken)
    assert not Assignment.objects.exists()


def test_only_a_body_can_assign():
    with pytest.raises(dbos.UsageError, match="not outside a workflow"):
        inbox.assign(Verdict, "reviewers", "x")


def test_a_missing_group_compensates_nothing(eve):
    @dbos.workflow
    def saga():
        dbos.compensate(note, "undone")
        return inbox.assign(Verdict, "later", "x").user

    handle = saga.start()
    testing.drain(raise_bugs=False)
    assert row(handle).reason == "blocked"
    eve.groups.create(name="later")
    dbos.retry(handle)
    answer(eve, YES)
    assert handle.result() == eve


class Reversed:
    name = "reversed"

    def encode(self, text):
        return base64.b64encode(text[::-1].encode()).decode()

    def decode(self, text):
        return base64.b64decode(text).decode()[::-1]


def test_a_serializer_covers_the_title_the_arguments_and_the_answer(ann, settings, mailoutbox):
    settings.DBOS = {"SERIALIZER": f"{__name__}.Reversed"}
    handle = waiting(review, ann, "secret title", description="secret", initial={"note": "secret"})
    assert titles(ann) == [mailoutbox[0].subject] == ["secret title"]
    answer(ann, {**YES, "note": "secret"})
    assert handle.result().data["note"] == "secret"
    with transaction.get_connection().cursor() as cursor:
        cursor.execute("SELECT a::text FROM dbos_inbox_assignments a")
        assert "secret" not in cursor.fetchone()[0]


class Essay(forms.Form):
    text = forms.CharField()


def test_an_answer_that_is_too_large_stays_on_the_form(ann, settings):
    @dbos.workflow
    def write():
        inbox.assign(Essay, ann, "Write")

    waiting(write)
    settings.DBOS = {"MAX_PAYLOAD_BYTES": 1024}
    assert "too large" in errors(inbox.for_user(ann).get().submit(ann, {"text": "x" * 2000}))
    assert titles(ann) == ["Write"]


def test_another_project_in_the_database_has_its_own_inbox(ann, settings):
    settings.DBOS = {"APP_NAME": "one"}
    waiting()
    assert titles(ann) == ["Review it"]
    settings.DBOS = {"APP_NAME": "two"}
    assert titles(ann) == []


def test_the_helper_says_what_is_wrong(ann):
    waiting(review, ann, "a"), waiting(review, ann, "b")
    with pytest.raises(AssertionError, match=r"who has \['a', 'b'\]"):
        answer(ann, YES)
    with pytest.raises(AssertionError, match="This field is required"):
        answer(ann, {}, title="b")
    assert answer(ann, YES, title="b").answered_by == f"user:{ann.pk}"


def test_the_async_twins(ann, eve):
    @dbos.workflow
    async def twice():
        return [(await inbox.aassign(Verdict, "reviewers", title)).user for title in "ab"]

    async def people():
        await aanswer(ann, YES)
        assignment = await (await inbox.afor_user(ann)).aget()
        await assignment.areassign(eve)
        assert isinstance(await assignment.aget_form(eve), Verdict)
        assert (await assignment.asubmit(eve, YES)).is_valid()

    handle = twice.start()
    async_to_sync(people)()
    testing.drain()
    assert handle.result() == [ann, eve]
