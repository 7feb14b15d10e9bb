"""``start`` and ``send``."""

import inspect
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any
from uuid import UUID

from ...db.django_connection import DjangoConnection
from ...engine import definitions
from ...errors import InvalidArgument
from ...features import results
from ...features.handles import Handle
from ...features.messages import send
from ...features.workflows import named
from ...models import WorkflowStatus
from ...serialization import preview
from ...status import NO_TOPIC, Status
from . import times, words
from .base import Answer, Progress, Subcommand
from .display import stored_json

#: For parameters whose annotations JSON cannot satisfy, or would misread.
_READERS: dict[str, Callable[[str], object]] = {
    "str": str,
    "int": int,
    "float": float,
    "bool": lambda text: {"true": True, "false": False}[text.strip().lower()],
    "Decimal": Decimal,
    "UUID": UUID,
    "date": lambda text: times.past(text, "The argument").date(),
    "datetime": lambda text: times.past(text, "The argument"),
}


def _argument(text: str, annotation: object) -> Any:
    # Under "from __future__ import annotations" it is a string already.
    kind = str(getattr(annotation, "__name__", annotation))
    if kind.endswith(" | None") and text != "null":
        kind = kind.removesuffix(" | None")
    kind = kind.rpartition(".")[2]
    try:
        return _READERS.get(kind, words.value)(text)
    except InvalidArgument:
        raise
    except (ValueError, ArithmeticError, KeyError):
        raise InvalidArgument(f"The argument {text!r} is no {kind}.") from None


def _arguments(
    name: str, args: list[str], kwargs: dict[str, str]
) -> tuple[list[Any], dict[str, Any]]:
    found = definitions.workflows.get(name)
    parameters = inspect.signature(found.fn).parameters.values() if found else ()
    by_name = {p.name: p.annotation for p in parameters}
    by_place = dict(
        enumerate(p.annotation for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
    )
    return (
        [_argument(text, by_place.get(place)) for place, text in enumerate(args)],
        {key: _argument(text, by_name.get(key)) for key, text in kwargs.items()},
    )


class Start(Subcommand):
    """Starts a workflow and prints its id."""

    name = "start"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("workflow", metavar="NAME", help="The workflow's name, or the last part of it.")
        add("values", nargs="*", metavar="ARGUMENT", help="JSON, or else plain text.")
        add("--kwarg", action="append", metavar="KEY=VALUE", help="A keyword argument.")
        add("--id", help="If this workflow exists, nothing new starts.")
        add("--queue")
        add("--partition")
        add("--priority", type=int, default=0, help="Lower runs first.")
        add("--dedup-key")
        add("--delay", metavar="WHEN", help="A duration or a date.")
        add("--timeout", metavar="WHEN", help="When the workflow is cancelled.")
        add("--attribute", action="append", metavar="KEY=VALUE")
        add("--about", action="append", metavar="MODEL:KEY", help="A subject.")
        add("--wait", nargs="?", const=True, metavar="DURATION", help="Wait for the result.")

    def run(self, options: Namespace, progress: Progress) -> Answer:
        name = words.workflow_name(options.workflow)
        args, kwargs = _arguments(name, options.values, words.pairs(options.kwarg, "--kwarg"))
        patience = times.duration(options.wait, "--wait") if isinstance(options.wait, str) else None
        workflow = named(name).using(
            id=options.id,
            queue=None if options.queue is None else words.queue(options.queue),
            partition=options.partition,
            priority=options.priority,
            dedup_key=options.dedup_key,
            attributes=words.attributes(options.attribute),
            subject=[words.subject(text) for text in options.about or ()],
        )
        if options.delay is not None:
            workflow = workflow.using(delay=times.future(options.delay, "--delay"))
        if options.timeout is not None:
            workflow = workflow.using(timeout=times.future(options.timeout, "--timeout"))
        handle = workflow.start(*args, **kwargs)
        data = {"id": handle.id, "created": handle.created}
        if not handle.created:
            progress("It exists already, so nothing new was started.")
        if options.wait is None:
            return Answer(data, [handle.id])
        progress(f"Waiting for {handle.id}")
        # The workflow's own exception is read from its row below, as a timeout is.
        with suppress(Exception):
            handle.result(timeout=patience)
        return _outcome(handle, data)


def _outcome(handle: Handle[Any], data: dict[str, Any]) -> Answer:
    (standing,) = results.read_results(DjangoConnection(), [handle.id])
    data |= {"status": standing.status, "output": stored_json(standing.output, standing.format)}
    if standing.status == Status.SUCCESS:
        return Answer(data, preview(standing.output, standing.format, 100_000).split("\n"))
    return Answer(data, [], f"{handle.id} is {standing.status}. {handle.why()}")


class Send(Subcommand):
    """Sends a message to a workflow."""

    name = "send"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("target", metavar="ID")
        parser.add_argument("message", help="JSON, or else plain text.")
        parser.add_argument("--topic")
        parser.add_argument("--idempotency-key", metavar="KEY")
        parser.add_argument("--to-forks", action="store_true", help="To its forks as well.")

    def run(self, options: Namespace, progress: Progress) -> Answer:
        (id,) = words.ids([options.target])
        message = words.value(options.message)
        awaited = WorkflowStatus.objects.filter(pk=id).values_list("suspend_key", flat=True).first()
        if send(id, message, options.topic, options.idempotency_key, options.to_forks):
            if awaited not in (None, options.topic or NO_TOPIC):
                advice = "no --topic" if awaited == NO_TOPIC else f"--topic {awaited!r}"
                progress(f"Note: it was waiting for a message with {advice}.")
            return Answer({"id": id, "sent": True}, [f"Sent to {id}."])
        return Answer({"id": id, "sent": False}, [], f"{id} has ended, so nothing was sent.")
