"""The options that pick workflows."""

import operator
from argparse import ArgumentParser, Namespace
from functools import reduce
from typing import Any

from ... import arguments
from ...inspection.filters import matching
from ...models import WorkflowQuerySet
from . import parse, parse_time

_MANY = {
    "status": "A status, or live, ended or blocked.",
    "name": "A workflow's name, or the last part of it.",
    "queue": "A queue's name.",
}
_ONE = {
    "id_prefix": ("TEXT", "The start of the id."),
    "parent": ("ID", "The children of this workflow."),
    "forked_from": ("ID", "The forks of this workflow."),
    "schedule": ("NAME", "Started by this schedule."),
    "app_version": ("VERSION", "Bound to this APP_VERSION."),
    "about": ("MODEL:KEY", "With this subject, as in shop.Order:42."),
    "since": ("WHEN", "Created at or after a date, or within an age such as 2h."),
    "before": ("WHEN", "Created before a date, or longer ago than an age."),
    "ended_since": ("WHEN", "Ended at or after it."),
    "ended_before": ("WHEN", "Ended before it."),
}
_TIMES = {
    "since": "created_after",
    "before": "created_before",
    "ended_since": "completed_after",
    "ended_before": "completed_before",
}


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def add_filters(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("filters")
    for key, text in _MANY.items():
        group.add_argument(_flag(key), action="append", metavar="A,B", help=text)
    for key, (metavar, text) in _ONE.items():
        also = ["--until"] if key == "before" else []
        group.add_argument(_flag(key), *also, metavar=metavar, help=text)
    group.add_argument("--attribute", action="append", metavar="KEY=VALUE", help="An attribute.")


def has_filters(options: Namespace) -> bool:
    return any(getattr(options, key) is not None for key in (*_MANY, *_ONE, "attribute"))


def selected(options: Namespace) -> WorkflowQuerySet:
    # An unset shell variable must not turn a filter into "everything".
    one = {key: arguments.optional_name(getattr(options, key), _flag(key)) for key in _ONE}
    many = {
        key: [word for text in getattr(options, key) or () for word in text.split(",")]
        for key in _MANY
    }
    criteria: dict[str, Any] = {
        "name": [parse.workflow_name(word, "name") for word in many["name"]] or None,
        "queue": [parse.queue(word, "queue_name") for word in many["queue"]] or None,
        "id_prefix": one["id_prefix"],
        "parent": one["parent"] and parse.ids([one["parent"]]),
        # The source may have been deleted since.
        "forked_from": one["forked_from"] and parse.spellings(one["forked_from"]),
        "schedule": one["schedule"] and parse.schedule(one["schedule"]),
        "version": one["app_version"],
        "subject": one["about"] and parse.subject(one["about"]),
    }
    for key, name in _TIMES.items():
        if text := one[key]:
            criteria[name] = parse_time.past(text, _flag(key))
    found = matching(criteria)
    for key, text in parse.pairs(options.attribute, "--attribute").items():
        # As in the admin, tenant=7 finds both the number and the string.
        as_json, as_text = (matching({"attributes": {key: v}}) for v in (parse.value(text), text))
        found &= as_json | as_text
    if many["status"]:
        return found.filter(reduce(operator.or_, map(parse.status, many["status"])))
    return found
