"""An instance of each of the package's classes that a workflow can store.

It uses only the public API, so a release can run it too. Run as a script, it prints what that
release stores for each, which is how ``released_classes.json`` was made.
"""

import json
from datetime import UTC, datetime

import dbos_django as dbos
from dbos_django import serialization

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)

VALUES = [
    dbos.Handle("order-1"),
    dbos.Status.SUCCESS,
    dbos.LAST_FAILURE,
    dbos.Topic("address"),
    dbos.Message("order-1", "hello", dbos.Topic("address"), "key"),
    dbos.message("address"),
    dbos.timer(5),
    dbos.Progress(status=dbos.Status.PENDING, events={"a": 1}, values=[2], offset=1, done=False),
    dbos.StepInfo(
        function_id=1,
        function_name="charge",
        output=3,
        error=None,
        child_workflow_id=None,
        started_at=NOON,
        completed_at=NOON,
    ),
    dbos.WorkflowInfo(
        "order-1", "order", dbos.Status.ERROR, "default", None, 0, None, None, None, {}, NOON, None
    ),
    dbos.queues.QueueInfo(name="mail", paused=False, declared=True, overridden=(), concurrency=2),
    dbos.schedules.ScheduleInfo(
        name="nightly",
        workflow="report",
        cron="@daily",
        timezone="UTC",
        catch_up="latest",
        overlap="skip",
        queue=None,
        paused=False,
        declared=True,
        removed=False,
        problem=None,
        last_run=None,
        next_runs=(NOON,),
        stored_arguments=(None, None),
    ),
]


def exported_errors():
    exported = [getattr(dbos, name) for name in dbos.__all__]
    return [cls for cls in exported if isinstance(cls, type) and issubclass(cls, Exception)]


def without_signatures(payload):
    """Parses a payload and drops its signatures, which depend on SECRET_KEY."""
    return json.loads(
        payload.text,
        object_hook=lambda node: {k: v for k, v in node.items() if not k.startswith("signature")},
    )


def stored_value(value):
    return without_signatures(serialization.dump(value))


def stored_classes_of_error(cls):
    return without_signatures(serialization.dump_error(cls("oops")))["classes"]


if __name__ == "__main__":
    from django.conf import settings

    settings.configure(SECRET_KEY="any")
    stored = {type(value).__name__: stored_value(value) for value in VALUES}
    errors = {cls.__name__: stored_classes_of_error(cls) for cls in exported_errors()}
    print(json.dumps({"values": stored, "errors": errors}, indent=1))
