"""A workflow that puts a secret wherever a payload can be stored."""

import asyncio
from contextlib import suppress

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import WorkflowStatus

SECRET = "Zebulon-Quibble"
QUESTION = dbos.Request[str, str]("question")
side = dbos.Queue("redaction-side")


@dbos.step(name="redaction.echo")
def echo(value):
    return value


@dbos.step(name="redaction.refuse", retries=1, retry_delay=0)
def refuse(value):
    dbos.write_stream("drafts", value)
    raise ValueError(value)


@dbos.workflow(name="redaction.child")
async def child(value, fails=False):
    await asyncio.gather(dbos.aset_event("seen", value), asyncio.sleep(0))
    if fails:
        raise LookupError(value)
    return value


@dbos.workflow(name="redaction.chatty")
def chatty(value, fails=False):
    dbos.compensate(echo, value)
    echo(value)
    for stage in ("first", "second"):
        dbos.set_event("stage", [stage, value])
    dbos.write_stream("log", value)
    dbos.close_stream("log")
    with suppress(ValueError):
        refuse(value)
    child.start(value).result()
    dbos.map(echo, [value, value])
    echo.using(queue=side)(value)
    dbos.recv(QUESTION).reply(value)
    if fails:
        raise ValueError(value)
    return value


def run_chatty(id, value=SECRET, subject=None, fails=False):
    options = {"attributes": {"who": value}, "dedup_key": value, "partition": value}
    handle = chatty.using(id=id, subject=subject, **options).start(value, fails)
    dbos.send(id, value, "never read")
    testing.drain()
    assert dbos.ask(id, value, QUESTION, idempotency_key="once") == value
    testing.drain()
    return handle


def redact(*ids):
    return WorkflowStatus.objects.filter(pk__in=ids).redact()
