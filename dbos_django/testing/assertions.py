"""Checking that a workflow survives crashes and deploys."""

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
from ..db.ownership import BatchWriter, Write
from ..engine.run import WorkflowRun
from ..engine.run_results import Blocked, Failed, Released, RunResult, Succeeded
from ..errors import InvalidArgument
from ..features import results
from ..features.handles import Handle
from ..features.workflows import Workflow
from ..inspection import export
from ..status import Status
from .driving import Driver, check_workflow
from .host import InlineHost


class _CrashingHost(InlineHost):
    """Loses its execution once: before a step, between a step and its checkpoint, or at the end."""

    def __init__(self, crash_at: int) -> None:
        super().__init__()
        self.boundaries = 0
        self._crash_at = crash_at
        self.place = "without a crash"

    def _crashes(self, place: str) -> bool:
        self.boundaries += 1
        if crashes := self.boundaries == self._crash_at:
            self.place = f"after a crash {place}"
        return crashes

    @property
    def stopping(self) -> bool:  # type: ignore[override]
        """A run asks this before it starts anything new."""
        return self._crashes("between two steps")

    def save(self, writer: BatchWriter, row: Write) -> bool:
        place = f"between the step {row.get('name')} and its checkpoint"
        return not self._crashes(place) and super().save(writer, row)

    def conclude(self, run: WorkflowRun, result: RunResult) -> None:
        crashes = self._crashes(f"as an execution of {run.claim.name} was ending")
        super().conclude(run, Released() if crashes else result)


def assert_crash_safe(
    workflow: Workflow[..., Any],
    /,
    *args: Any,
    after_start: Callable[[Handle[Any]], object] | None = None,
    observe: Callable[[], object] | None = None,
    **kwargs: Any,
) -> None:
    """Runs a workflow once for each place where it could crash, and compares with a quiet run.

    Each run is rolled back. ``after_start`` can send the messages that it needs. ``observe`` is
    called after each run and its answer is compared too: a count of the rows written, say.
    """
    check_workflow(workflow, "assert_crash_safe")

    def trial(crash_at: int) -> tuple[dict[str, object], _CrashingHost]:
        with transaction.atomic(config().database):
            host = _CrashingHost(crash_at)
            handle = workflow.start(*args, **kwargs)
            if after_start is not None:
                after_start(handle)
            try:
                Driver(host).finish(handle)
            except AssertionError as stuck:
                raise AssertionError(f"{workflow.name} is stuck {host.place}. {stuck}") from None
            seen = _summary(host, handle) | {"observation": observe and _snapshot(observe())}
            transaction.set_rollback(True, config().database)
        return seen, host

    (expected, quiet), (again, _) = trial(0), trial(0)
    if expected["observation"] != again["observation"]:
        raise AssertionError(
            f"observe() gave {expected['observation']!r} and then {again['observation']!r} with no "
            "crash at all, so it could show nothing. Leave out new keys and times, and reset "
            "whatever is outside the database in after_start."
        )
    # A result that holds a new row's key, say, differs from run to run with no crash at all.
    compared = [aspect for aspect in expected if expected[aspect] == again[aspect]]
    for crash_at in range(1, quiet.boundaries + 1):
        seen, host = trial(crash_at)
        for aspect in compared:
            if seen[aspect] != expected[aspect]:
                raise AssertionError(
                    f"The {aspect} of {workflow.name} differs {host.place}: "
                    f"{seen[aspect]!r} instead of {expected[aspect]!r}."
                )


def _snapshot(value: object) -> object:
    """A queryset would be read after the rollback, and a fake's list changed by the next run."""
    if isinstance(value, Model):  # Instances compare by their keys alone.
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
    (standing,) = results.read_results(host.db, [handle.id])
    document = export.export(handle.id)
    outcome = standing.outcome().decode()
    if standing.status == Status.SUCCESS:
        result = export.replay_exported(document)
        replayed = serialization.load(*result.output) if isinstance(result, Succeeded) else None
        if replayed != outcome and repr(replayed) != repr(outcome):
            raise AssertionError(
                f"{document['name']} returned {outcome!r}, and {replayed!r} when it was replayed. "
                "Its body must get the time, chance and other outside values from steps."
            )
    return {
        "status": standing.status,
        "list of steps": [step["name"] for step in document["steps"]],
        "outcome": repr(outcome) if isinstance(outcome, BaseException) else outcome,
    }


def assert_replays(
    history: Mapping[str, Any] | Handle[Any] | os.PathLike[str] | str | bytes,
) -> None:
    """Fails if today's code could not go on with a history. No step runs.

    It takes what the admin downloads, as a path, as JSON or parsed, or else a handle.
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
