"""The forms and the workflows that the inbox's tests share."""

import asyncio
from datetime import timedelta

from django import forms

import dbos_django as dbos
from dbos_django import inbox, testing

DAY = timedelta(days=1)
YES = {"verdict": "yes"}


class Verdict(forms.Form):
    verdict = forms.ChoiceField(choices=[("yes", "Yes"), ("no", "No")], widget=forms.RadioSelect)
    note = forms.CharField(required=False, max_length=20, help_text="The customer will see this.")


class Proof(forms.Form):
    amount = forms.IntegerField()
    scan = forms.FileField()


@dbos.workflow
def review(to="reviewers", title="Review it", **options):
    return inbox.assign(Verdict, to=to, title=title, **options)


@dbos.workflow
def prove():
    return inbox.assign(Proof, to="reviewers", title="Prove it")


@dbos.workflow
def escalating(boss, patience=DAY):
    try:
        answer = inbox.assign(Verdict, to="reviewers", title="Refund 7", timeout=patience)
    except dbos.WaitTimeout:
        answer = inbox.assign(Verdict, to=boss, title="Escalated: refund 7")
    return answer.data["verdict"], answer.user


@dbos.workflow
async def either(first, second):
    tasks = [
        asyncio.ensure_future(inbox.aassign(Verdict, user, "Either")) for user in (first, second)
    ]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    await dbos.arecv("go")
    return done.pop().result().user


def waiting(workflow=review, *args, **kwargs):
    handle = workflow.start(*args, **kwargs)
    testing.drain()
    return handle


def titles(user):
    return [assignment.title for assignment in inbox.for_user(user)]


def errors(form):
    return " ".join(form.non_field_errors())
