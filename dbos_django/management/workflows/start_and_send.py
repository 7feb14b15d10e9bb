"""Defines the ``start`` and ``send`` subcommands."""

import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any
from uuid import UUID

from django.apps import apps
from django.db.models import Model

from ... import errors, signatures
from ...engine import definitions
from ...errors import InvalidArgument
from ...features.handles import Handle
from ...features.messages.sending import send
from ...features.workflows import named
from ...inspection import rows
from ...models import WorkflowStatus
from ...serialization import preview
from ...status import NO_TOPIC, Status
from . import parse, parse_time
from .base import Output, Progress, Subcommand
from .terminal import stored_json

#: How to parse an argument, by the name of its annotation. Any other is parsed as JSON.
_PARSERS: dict[str, Callable[[str], object]] = {
    "str": str,
    "int": int,
    "float": float,
    "bool": lambda text: {"true": True, "false": False}[text.strip().lower()],
    "Decimal": Decimal,
    "UUID": UUID,
    "date": lambda text: parse_time.past(text, "The argument").date(),
    "datetime": lambda text: parse_time.past(text, "The argument"),
}


def _argument(text: str, annotation: object) -> Any:
    # Under "from __future__ import annotations" it is a string already.
    annotation = getattr(annotation, "__forward_arg__", annotation)
    kind = str(getattr(annotation, "__name__", annotation))
    if kind.endswith(" | None") and text != "null":
        kind = kind.removesuffix(" | None")
    kind = kind.rpartition(".")[2]
    if kind not in _PARSERS and (instance := _instance(text, annotation, kind)) is not None:
        return instance
    try:
        return _PARSERS.get(kind, parse.value)(text)
    except InvalidArgument:
        raise
    except (ValueError, ArithmeticError, KeyError):
        raise InvalidArgument(f"The argument {text!r} is not a valid {kind}.") from None


def _instance(text: str, annotation: object, kind: str) -> Model | None:
    """Reads a key, or "shop.Order:42", if the parameter takes a model instance."""
    models = [m for m in apps.get_models() if m is annotation] or [
        m for m in apps.get_models() if m.__name__ == kind and not isinstance(annotation, type)
    ]
    if not models and not (isinstance(annotation, type) and issubclass(annotation, Model)):
        return None
    has_label = len(models) != 1 or re.match(r"\w+\.\w+:", text)
    key = parse.subject(text if has_label else f"{models[0]._meta.label}:{text}")
    if (instance := key._meta.base_manager.filter(pk=key.pk).first()) is None:
        raise InvalidArgument(f"There is no {key._meta.label} with the key {key.pk}.")
    return instance


def _class_of(fn: Callable[..., Any]) -> object:
    """Returns the model that defines a method, or ``Model`` for a mixin."""
    name = getattr(fn, "__qualname__", "").rpartition(".")[0]
    found = getattr(sys.modules.get(fn.__module__), name, None)
    return found if isinstance(found, type) and issubclass(found, Model) else Model


def _arguments(
    name: str, args: list[str], kwargs: dict[str, str]
) -> tuple[list[Any], dict[str, Any]]:
    """Converts command-line text to the workflow's arguments, following its annotations."""
    found = definitions.workflows.get(name)
    parameters = signatures.signature(found.fn).parameters.values() if found else ()
    by_name = {p.name: p.annotation for p in parameters}
    if found and found.first_parameter == "self":
        by_name["self"] = _class_of(found.fn)
    by_position = dict(
        enumerate(by_name[p.name] for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
    )
    return (
        [_argument(text, by_position.get(position)) for position, text in enumerate(args)],
        {key: _argument(text, by_name.get(key)) for key, text in kwargs.items()},
    )


class Start(Subcommand):
    """Starts a workflow or a step, and prints its id."""

    name = "start"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("workflow", metavar="NAME", help="Its name, or the last part of it.")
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

    def run(self, options: Namespace, progress: Progress) -> Output:
        name = parse.workflow_name(options.workflow)
        args, kwargs = _arguments(name, options.values, parse.pairs(options.kwarg, "--kwarg"))
        wait_timeout = (
            parse_time.duration(options.wait, "--wait") if isinstance(options.wait, str) else None
        )
        workflow = named(name).using(
            id=options.id,
            queue=None if options.queue is None else parse.queue(options.queue),
            partition=options.partition,
            priority=options.priority,
            dedup_key=options.dedup_key,
            attributes=parse.attributes(options.attribute),
        )
        if options.about:
            workflow = workflow.using(subject=[parse.subject(text) for text in options.about])
        if options.delay is not None:
            workflow = workflow.using(delay=parse_time.future(options.delay, "--delay"))
        if options.timeout is not None:
            workflow = workflow.using(timeout=parse_time.future(options.timeout, "--timeout"))
        handle = workflow.start(*args, **kwargs)
        data = {"id": handle.id, "created": handle.created}
        if not handle.created:
            progress("It exists already, so nothing new was started.")
        if options.wait is None:
            return Output(data, [handle.id])
        progress(f"Waiting for {handle.id}")
        # A failure or a timeout is reported below, from the workflow's row.
        with suppress(Exception):
            handle.result(timeout=wait_timeout)
        return _outcome(handle, data)


def _outcome(handle: Handle[Any], data: dict[str, Any]) -> Output:
    if (row := WorkflowStatus.objects.filter(pk=handle.id).first()) is None:
        raise errors.not_found(handle.id)
    result = rows.stored_result(row)
    data |= {"status": row.status, "output": stored_json(result.output, result.format)}
    if row.status == Status.SUCCESS:
        return Output(data, preview(result.output, result.format, 100_000).split("\n"))
    return Output(data, [], f"{handle.id} is {row.status}. {handle.why()}")


class Send(Subcommand):
    """Sends a message to a workflow."""

    name = "send"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("target", metavar="ID")
        parser.add_argument("message", help="JSON, or else plain text.")
        parser.add_argument("--topic")
        parser.add_argument("--idempotency-key", metavar="KEY")
        parser.add_argument("--to-forks", action="store_true", help="To its forks as well.")

    def run(self, options: Namespace, progress: Progress) -> Output:
        (id,) = parse.ids([options.target])
        message = parse.value(options.message)
        awaited = WorkflowStatus.objects.filter(pk=id).values_list("suspend_key", flat=True).first()
        if send(id, message, options.topic, options.idempotency_key, options.to_forks):
            if awaited not in (None, options.topic or NO_TOPIC):
                advice = "no --topic" if awaited == NO_TOPIC else f"--topic {awaited!r}"
                progress(f"Note: it was waiting for a message with {advice}.")
            return Output({"id": id, "sent": True}, [f"Sent to {id}."])
        return Output({"id": id, "sent": False}, [], f"{id} has ended, so nothing was sent.")
