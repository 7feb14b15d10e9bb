"""``mock_remote``, which stands in for a DBOS application in a test."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import orjson

from .. import errors
from ..features.remote.addresses import RemoteId
from ..features.remote.payloads import Stored
from ..features.remote.tables import (
    Answer,
    Application,
    Existing,
    NewWorkflows,
    Question,
    stand_ins,
)
from ..serialization import PORTABLE
from ..serialization.plain import portable_json
from ..status import NO_TOPIC, Status
from .workflows import RemoteWorkflow


@dataclass
class MockedWorkflow:
    """One workflow that was started on the stand-in. A test may read it and change it."""

    id: str
    status: Status = Status.PENDING
    #: What it has been sent, as pairs of the topic and the message.
    messages: list[tuple[str | None, Any]] = field(default_factory=list)
    events: dict[str, Any] = field(default_factory=dict)
    streams: dict[str, list[Any]] = field(default_factory=dict)
    _outcome: str | None = None

    def succeed(self, value: object = None) -> None:
        self.status, self._outcome = Status.SUCCESS, portable_json(value, "the result")

    def fail(self, error: Exception) -> None:
        """Ends it with an error, which its callers get as a ``RemoteError``."""
        record = {"name": type(error).__name__, "message": str(error)}
        self.status, self._outcome = Status.ERROR, portable_json(record, "the error")

    def answer(self, question: Question) -> Answer:
        found: Mapping[Any, Any] = {}
        if question.kind == "event":
            found = {k: value for k, value in self.events.items() if question.key in (k, None)}
        elif question.kind == "stream":
            values = list(enumerate(self.streams.get(question.key or "", ())))
            found = dict(values[question.offset :][: question.limit])
        items = [Stored(k, portable_json(value, "a value"), PORTABLE) for k, value in found.items()]
        has_failed = question.kind == "event" and self.status == Status.ERROR
        if self._outcome is not None and (question.kind == "result" or has_failed):
            items.insert(0, Stored(None, self._outcome, PORTABLE))
        return Answer(self.status.value, items)


class _StandIn(Application):
    """A fake application, which keeps its workflows in memory and calls a mock for each start."""

    def __init__(self) -> None:
        #: For each workflow name, the function that begins a workflow from its id and arguments.
        self.mocks: dict[str, Any] = {}
        self._workflows: dict[str, tuple[MockedWorkflow, NewWorkflows]] = {}
        self._message_ids: set[str] = set()

    def insert(self, shared: NewWorkflows, inputs: dict[str, str]) -> int:
        if shared.name not in self.mocks:
            raise AssertionError(
                f"The remote workflow {shared.name} belongs to an application that is mocked. "
                "Give it a mock_remote() too."
            )
        new = {id: text for id, text in inputs.items() if self.find(shared, id) is None}
        for id, text in new.items():
            self._workflows[id] = self.mocks[shared.name](id, orjson.loads(text)), shared
        return len(new)

    def find(self, shared: NewWorkflows, id: str) -> Existing | None:
        holders = [id] if id in self._workflows else []
        if shared.dedup_key is not None:
            holders += [
                workflow.id
                for workflow, its in self._workflows.values()
                if (its.queue, its.dedup_key) == (shared.queue, shared.dedup_key)
                and not workflow.status.ended
            ]
        for holder in holders:
            _, its = self._workflows[holder]
            return Existing(holder, its.name, its.token)
        return None

    def _get(self, id: RemoteId) -> MockedWorkflow:
        if id.bare not in self._workflows:
            raise errors.not_found(id)
        return self._workflows[id.bare][0]

    def send(self, id: RemoteId, text: str, topic: str, message_id: str) -> bool:
        workflow = self._get(id)
        if message_id not in self._message_ids and not workflow.status.ended:
            self._message_ids.add(message_id)
            workflow.messages.append((None if topic == NO_TOPIC else topic, orjson.loads(text)))
        return message_id in self._message_ids

    def cancel(self, id: RemoteId, *, children: bool) -> list[str]:
        if (workflow := self._get(id)).status.ended:
            return []
        workflow.status = Status.CANCELLED
        return [workflow.id]

    def ask(self, questions: list[Question], *, with_text: bool = True) -> list[Answer]:
        return [
            self._get(q.id).answer(q) if q.id.bare in self._workflows else Answer(None, [])
            for q in questions
        ]


@contextmanager
def mock_remote(
    workflow: RemoteWorkflow,
    *,
    ends: bool = True,
    events: Mapping[str, Any] | None = None,
    streams: Mapping[str, Sequence[Any]] | None = None,
    **options: Any,
) -> Iterator[mock.Mock]:
    """Has each start of a remote workflow call a ``Mock(**options)``, and touch no database.

    What the mock returns or raises is the workflow's outcome. With ``ends=False`` the workflow runs
    until the test ends it. The mock's ``started`` lists a ``MockedWorkflow`` for each start.
    """
    if not isinstance(workflow, RemoteWorkflow):
        raise errors.InvalidArgument(
            f"mock_remote() takes what remote() returns, not {workflow!r}."
        )
    if "wraps" not in options:
        options.setdefault("return_value", None)
    double = mock.Mock(started=[], **options)

    def begin(id: str, given: dict[str, Any]) -> MockedWorkflow:
        started = MockedWorkflow(id, events=dict(events or {}))
        started.streams = {key: list(values) for key, values in (streams or {}).items()}
        double.started.append(started)
        try:
            value = double(*given["positionalArgs"], **given["namedArgs"])
        except Exception as error:
            started.fail(error)
        else:
            if ends:
                started.succeed(value)
        return started

    stand_in = stand_ins.get(workflow.system)
    stand_in = stand_in if isinstance(stand_in, _StandIn) else _StandIn()
    with (
        mock.patch.dict(stand_ins, {workflow.system: stand_in}),
        mock.patch.dict(stand_in.mocks, {workflow.name: begin}),
    ):
        yield double
