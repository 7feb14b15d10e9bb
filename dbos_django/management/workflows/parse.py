"""Parses ids, names, statuses and values from the command line."""

import json
from contextlib import suppress
from typing import Any
from uuid import UUID

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db.models import Model, Q

from ... import arguments
from ...engine import definitions
from ...errors import InvalidArgument, WorkflowNotFound
from ...features.fork.restart_points import LAST_FAILURE, LAST_STEP, FromStep
from ...features.queues import run_time
from ...features.schedules import declaring
from ...formatting import did_you_mean
from ...inspection import labels
from ...inspection.filters import known_names
from ...models import Schedule, WorkflowStatus


def status(text: str) -> Q:
    word = "_".join(text.lower().replace("-", " ").split())
    if word not in labels.FILTERS:
        advice = did_you_mean(
            word, labels.FILTERS, f"The statuses are {', '.join(labels.FILTERS)}."
        )
        raise InvalidArgument(f"There is no status {text!r}. {advice}")
    return labels.FILTERS[word]


def _matches(word: str, known: set[str]) -> list[str]:
    return sorted(name for name in known if f".{name.lower()}".endswith(f".{word.lower()}"))


def _resolve_name(text: str, what: str, known: set[str], column: str | None = None) -> str:
    """Returns the known name that the text means, ignoring case and any dotted prefix left out.

    A name that some workflow has in ``column`` is accepted too, even if the code no longer has it.
    """
    word = arguments.name(text, what).strip()
    if word in known or (column and WorkflowStatus.objects.filter(**{column: word}).exists()):
        return word
    matches = _matches(word, known)
    if len(matches) > 1:
        raise InvalidArgument(f"The {what} {word!r} could be {' or '.join(matches)}. Say which.")
    if not matches:
        names = {name.rpartition(".")[2] if "." not in word else name for name in known}
        advice = did_you_mean(word, names, "Check its spelling.")
        raise InvalidArgument(f"There is no {what} {word!r}. {advice}")
    return matches[0]


def workflow_name(text: str, column: str | None = None) -> str:
    """Every step is a job too, so a shortened name means a step only if it fits no workflow."""
    known, jobs = known_names(), definitions.job_names()
    if text.strip() not in jobs and _matches(text.strip(), known - jobs):
        known -= jobs
    return _resolve_name(text, "workflow name", known, column)


def queue(text: str, column: str | None = None) -> str:
    return _resolve_name(text, "queue", {queue.name for queue in run_time.list()}, column)


def schedule(text: str) -> str:
    known = {*declaring.declared, *Schedule.objects.values_list("name", flat=True)}
    return _resolve_name(text, "schedule", known, "schedule_name")


def spellings(text: str) -> list[str]:
    """Returns the ids that the text could mean: itself, without quotes, and as a standard UUID."""
    bare = text.strip().strip("'\"“”`")
    with suppress(ValueError):
        return [text, bare, str(UUID(bare))]
    return [text, bare]


def ids(texts: list[str], *, prefix: bool = False) -> list[str]:
    """Returns the ids of existing workflows, or raises ``WorkflowNotFound``.

    With ``prefix``, a unique beginning of an id is enough. Only subcommands that read allow that.
    """
    typed = [spellings(arguments.workflow_id(text)) for text in texts]
    rows = WorkflowStatus.objects.values_list("pk", flat=True)
    existing = set(rows.filter(pk__in=[id for some in typed for id in some]))
    found = []
    for text, bare, *more in typed:
        if exact := [id for id in (text, bare, *more) if id in existing]:
            found.append(exact[0])
            continue
        has_prefix = Q(pk__startswith=bare or text) | Q(pk__startswith=(bare or text).lower())
        near = sorted(rows.filter(has_prefix | Q(pk=bare.upper()))[:2])
        if prefix and len(near) == 1:
            found += near
            continue
        advice = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
        raise WorkflowNotFound(f"There is no workflow with the id {text!r}.{advice}")
    return found


def subject(text: str) -> Model:
    """Parses "shop.Order:42" into an unsaved instance.

    The row need not exist, since a customer's workflows may be erased after the customer is.
    """
    label, _, key = text.strip().partition(":" if ":" in text else " ")
    models = {model._meta.label_lower: model for model in apps.get_models()}
    if not key:
        raise InvalidArgument(
            f"{text!r} is not a subject. Write app.Model:key, as in shop.Order:42."
        )
    model = models[_resolve_name(label, "model", set(models))]
    try:
        return model(pk=model._meta.pk.to_python(key.strip()))
    except ValidationError:
        raise InvalidArgument(f"{key!r} is not a primary key of {model._meta.label}.") from None


def from_step(text: str) -> FromStep:
    word = text.strip()
    landmarks = {"last": LAST_STEP, "last_step": LAST_STEP, "last_failure": LAST_FAILURE}
    with suppress(ValueError):
        return int(word)
    return landmarks.get(word.lower().replace("-", "_").replace(" ", "_"), word)


def _refuse_constant(word: str) -> None:
    raise ValueError(f"JSON has no {word}")


def value(text: str) -> Any:
    """Parses JSON, or returns plain text as it is. Text that looks like broken JSON is refused."""
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        word = text.strip().lower()
        if word.startswith(("{", "[", '"')) or word in ("true", "false", "null") or text == "None":
            raise InvalidArgument(
                f"{text[:60]!r} is not valid JSON ({error}). JSON has double quotes, and true, "
                "false and null."
            ) from None
        return text


def pairs(texts: list[str] | None, option: str) -> dict[str, str]:
    """Parses KEY=VALUE arguments."""
    found = {}
    for text in texts or ():
        key, equals, rest = text.partition("=")
        # Spaces belong to the value, unless they are on both sides: "a = 1".
        key, rest = key.strip(), rest.strip() if key.endswith(" ") else rest
        if not (key and equals):
            raise InvalidArgument(f"{option} takes KEY=VALUE, not {text!r}.")
        if key in found:
            raise InvalidArgument(f"{option} gives {key!r} twice. Keep one.")
        found[key] = rest
    return found


def attributes(texts: list[str] | None, option: str = "--attribute") -> dict[str, Any] | None:
    return {key: value(text) for key, text in pairs(texts, option).items()} or None
