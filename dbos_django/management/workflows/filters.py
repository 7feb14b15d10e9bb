"""Defines the options that select workflows, such as ``--status`` and ``--since``."""

import operator
from argparse import ArgumentParser, Namespace
from functools import reduce
from typing import Any

from ... import arguments
from ...inspection.filters import matching
from ...models import WorkflowQuerySet
from . import parse, parse_time

_LIST_FILTERS = {
    "status": "A status, or live, ended or blocked.",
    "name": "A workflow's name, or the last part of it.",
    "queue": "A queue's name.",
}
_SINGLE_FILTERS = {
    "id_prefix": ("TEXT", "The start of the id."),
    "parent": ("ID", "The children of this workflow."),
    "forked_from": ("ID", "The forks of this workflow."),
    "schedule": ("NAME", "Started by this schedule."),
    "app_version": ("VERSION", "Bound to this APP_VERSION."),
    "about": ("MODEL:KEY", "With this subject, as in shop.Order:42."),
    "since": ("WHEN", "Created at or after a date, or within an age such as 2h."),
    "before": ("WHEN", "Created before a date, or longer ago than an age."),
    "ended_since": ("WHEN", "Ended at or after a date, or within an age."),
    "ended_before": ("WHEN", "Ended before a date, or longer ago than an age."),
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
    for key, text in _LIST_FILTERS.items():
        group.add_argument(_flag(key), action="append", metavar="A,B", help=text)
    for key, (metavar, text) in _SINGLE_FILTERS.items():
        also = ["--until"] if key == "before" else []
        group.add_argument(_flag(key), *also, metavar=metavar, help=text)
    group.add_argument("--attribute", action="append", metavar="KEY=VALUE", help="An attribute.")


def has_filters(options: Namespace) -> bool:
    return any(
        getattr(options, key) is not None for key in (*_LIST_FILTERS, *_SINGLE_FILTERS, "attribute")
    )


def selected(options: Namespace) -> WorkflowQuerySet:
    """Returns the workflows that match all the filters on the command line."""
    # Refuse an empty value, so that an unset shell variable cannot select everything.
    single = {
        key: arguments.optional_name(getattr(options, key), _flag(key)) for key in _SINGLE_FILTERS
    }
    lists = {
        key: [word for text in getattr(options, key) or () for word in text.split(",")]
        for key in _LIST_FILTERS
    }
    criteria: dict[str, Any] = {
        "name": [parse.workflow_name(word, "name") for word in lists["name"]] or None,
        "queue": [parse.queue(word, "queue_name") for word in lists["queue"]] or None,
        "id_prefix": single["id_prefix"],
        "parent": single["parent"] and parse.ids([single["parent"]]),
        # The original may have been deleted, so do not require that it exists.
        "forked_from": single["forked_from"] and parse.spellings(single["forked_from"]),
        "schedule": single["schedule"] and parse.schedule(single["schedule"]),
        "version": single["app_version"],
        "subject": single["about"] and parse.subject(single["about"]),
    }
    for key, name in _TIMES.items():
        if text := single[key]:
            criteria[name] = parse_time.past(text, _flag(key))
    found = matching(criteria)
    for key, text in parse.pairs(options.attribute, "--attribute").items():
        # As in the admin, tenant=7 finds both the number and the string.
        as_json, as_text = (matching({"attributes": {key: v}}) for v in (parse.value(text), text))
        found &= as_json | as_text
    if lists["status"]:
        return found.filter(reduce(operator.or_, map(parse.status, lists["status"])))
    return found
