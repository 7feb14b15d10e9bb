"""Assertions that a workflow survives crashes, and that new code can replay an old history."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from django.db import transaction
from django.db.models import Model, QuerySet

from .. import serialization
from ..conf import config
from ..db.django_connection import atomic_like_test_case, engine_connection
from ..db.ownership import BatchWriter, Write
from ..engine.run import WorkflowRun
from ..engine.run_results import Blocked, Failed, Released, RunResult, Succeeded
from ..errors import InvalidArgument
from ..features import results
from ..features.handles import Handle
from ..features.jobs import Startable
from ..features.workflows import Workflow
from ..inspection import export
from ..status import Status
from . import asking
from .driving import Driver, check_workflow
from .host import InlineHost


class _CrashingHost(InlineHost):
    """This host simulates one crash, at the ``crash_at``-th point where one could happen.

    Those points are before each step, between a step and its checkpoint, and at the end of each
    run. With ``crash_at=0`` it only counts them.
    """

    def __init__(self, crash_at: int) -> None:
        super().__init__()
        self.crash_points = 0
        self._crash_at = crash_at
        self.place = "without a crash"

    def _crashes(self, place: str) -> bool:
        self.crash_points += 1
        if crashes := self.crash_points == self._crash_at:
            self.place = f"after a crash {place}"
        return crashes

    @property
    def stopping(self) -> bool:  # type: ignore[override]
        """A run checks this before each new step, so returning True ends it there."""
        return self._crashes("between two steps")

    def save(self, writer: BatchWriter, row: Write) -> bool:
        place = f"between the step {row.get('name')} and its checkpoint"
        return not self._crashes(place) and super().save(writer, row)

    def conclude(self, run: WorkflowRun, result: RunResult) -> None:
        crashes = self._crashes(f"as a run of {run.claim.name} was ending")
        super().conclude(run, Released() if crashes else result)


def assert_crash_safe(
    workflow: Workflow[..., Any] | Startable[..., Any],
    /,
    *args: Any,
    after_start: Callable[[Handle[Any]], object] | None = None,
    observe: Callable[[], object] | None = None,
    **kwargs: Any,
) -> None:
    """Fails if a crash at any point would change what a workflow does.

    It runs the workflow once for each point where it could crash, and compares that with a run that
    has no crash. Each run is rolled back. ``after_start`` can send the messages and requests that
    the workflow needs. ``observe`` is called after each run, and what it returns is compared too,
    such as a count of the rows written.
    """
    workflow = check_workflow(workflow, "assert_crash_safe")

    def trial(crash_at: int) -> tuple[dict[str, object], _CrashingHost]:
        with atomic_like_test_case(engine_connection()):
            host = _CrashingHost(crash_at)
            handle = workflow.start(*args, **kwargs)
            if after_start is not None:
                with asking.on_host(host):
                    after_start(handle)
            try:
                Driver(host).finish(handle)
            except AssertionError as stuck:
                raise AssertionError(f"{workflow.name} is stuck {host.place}. {stuck}") from None
            seen = _summary(host, handle) | {"observation": observe and _snapshot(observe())}
            transaction.set_rollback(True, config().database)
        return seen, host

    (expected, uncrashed), (again, _) = trial(0), trial(0)
    if expected["observation"] != again["observation"]:
        raise AssertionError(
            f"observe() gave {expected['observation']!r} and then {again['observation']!r} with no "
            "crash at all, so it could show nothing. Leave out new keys and times, and reset "
            "whatever is outside the database in after_start."
        )
    # Compare only what is the same in two runs without a crash. A result that holds a new row's
    # primary key, for example, differs every time.
    compared = [aspect for aspect in expected if expected[aspect] == again[aspect]]
    for crash_at in range(1, uncrashed.crash_points + 1):
        seen, host = trial(crash_at)
        for aspect in compared:
            if seen[aspect] != expected[aspect]:
                raise AssertionError(
                    f"The {aspect} of {workflow.name} differs {host.place}: "
                    f"{seen[aspect]!r} instead of {expected[aspect]!r}."
                )


def _snapshot(value: object) -> object:
    """Copies what ``observe`` returned, so that it can be compared later.

    Otherwise a queryset would be read after the rollback, and the next run could change a list.
    """
    if isinstance(value, Model):  # Model instances would compare by primary key alone.
        fields = (field for field in value._meta.concrete_fields if not field.primary_key)
        return {field.attname: field.value_from_object(value) for field in fields}
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_snapshot, value))
    if isinstance(value, list | QuerySet | Iterator):
        return list(map(_snapshot, value))
    return copy(value) if isinstance(value, set) or is_dataclass(value) else value


def _summary(host: InlineHost, handle: Handle[Any]) -> dict[str, object]:
    """Returns the aspects of an ended workflow that are compared, and checks that it replays."""
    (ended,) = results.read_results(host.db, [handle.id])
    document = export.export(handle.id)
    outcome = ended.outcome().decode()
    if ended.status == Status.SUCCESS:
        result = export.replay_exported(document)
        replayed = serialization.load(*result.output) if isinstance(result, Succeeded) else None
        if replayed != outcome and repr(replayed) != repr(outcome):
            raise AssertionError(
                f"{document['name']} returned {outcome!r}, and {replayed!r} when it was replayed. "
                "Its body must get the time, random numbers and other outside values from steps."
            )
    return {
        "status": ended.status,
        "list of steps": [step["name"] for step in document["steps"]],
        "outcome": repr(outcome) if isinstance(outcome, BaseException) else outcome,
    }


def assert_replays(
    history: Mapping[str, Any] | Handle[Any] | os.PathLike[str] | str | bytes,
) -> None:
    """Fails if the current code could not continue a workflow that has this history.

    No step is run. The history is a handle, or the file that the admin downloads: as a path, as
    JSON text or already parsed.
    """
    document = _read(history)
    result, name = export.replay_exported(document), document["name"]
    match result:
        case Blocked(cause, bug):
            raise AssertionError(f"{name} {cause}.") from (bug.error if bug else None)
        case Released(cause) if cause is not None:
            raise AssertionError(f"{name} {cause}.")
        case Failed(error=error) if document.get("status") != Status.ERROR:
            raise AssertionError(f"{name} now raises {error!r} on this history.") from error


def _read(history: object) -> Any:
    if isinstance(history, Handle):
        return export.export(history.id)
    if isinstance(history, str) and "{" in history[:10]:
        history = history.encode(errors="surrogatepass")
    elif isinstance(history, str | os.PathLike):
        try:
            history = Path(history).read_bytes()
        except OSError as error:
            raise InvalidArgument(
                f"The history's file cannot be read: {error}. For an id, pass dbos.handle(id)."
            ) from error
    try:
        return json.loads(history) if isinstance(history, bytes) else history
    except ValueError as error:
        raise InvalidArgument(f"The history is not JSON: {error}.") from error
