"""Exports a workflow's history as JSON, and replays an exported history against today's code."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import errors
from ..db.statements import Database
from ..db.transactions import Transaction
from ..engine import definitions, histories
from ..engine.dry_run import replay
from ..engine.histories import History, UnfinishedStep
from ..engine.journal import Entry
from ..engine.outcomes import Outcome
from ..engine.run_results import RunResult
from ..errors import InvalidArgument
from ..serialization.formats import REDACTED
from .rows import all_workflows, stored_inputs

_FORMAT = "dbos_django.history/1"


class Recording(NamedTuple):
    """A recording holds everything that is needed to replay one workflow."""

    id: str
    name: str
    status: str
    inputs: str | None
    format: str | None
    history: History


def read(ids: list[str]) -> list[Recording]:
    """Reads the recordings of those workflows that exist.

    It uses one snapshot, because ``continue_as_new`` replaces the inputs and the steps together.
    """

    def work(db: Database) -> list[Recording]:
        rows = all_workflows().filter(pk__in=ids)
        inputs, recorded = stored_inputs(ids), histories.read(db, ids)
        return [
            Recording(id, name or "", status or "", inputs.get(id), format, recorded[id])
            for id, name, status, format in rows.values_list(
                "pk", "name", "status", "serialization"
            )
        ]

    return Transaction(work, repeatable=True, isolation="REPEATABLE READ").commit()


def export(id: str) -> dict[str, Any]:
    """Returns a JSON document with the inputs and every step's result, in their stored form."""
    if not (found := read([id])):
        raise errors.not_found(id)
    _, workflow, status, inputs, format, history = found[0]
    if format == REDACTED:
        raise errors.redacted(id, "it has no history to export")
    return {
        "format": _FORMAT,
        "id": id,
        "name": workflow,
        "status": status,
        "inputs": inputs,
        "serialization": format,
        "steps": [
            {"id": position, "name": name, **outcome._asdict()}
            | {"fingerprint": history.fingerprints.get(position)}
            for position, (name, outcome) in sorted(history.steps.items())
        ],
        "superseded": [{"id": at, "name": name} for at, name in sorted(history.superseded.items())],
        "unfinished": [
            {"id": position, **attempt._asdict()}
            for position, attempt in sorted(history.unfinished.items())
            if position not in history.steps
        ],
        "journal": [list(entry) for entry in history.journal],
    }


def replay_exported(document: Mapping[str, Any]) -> RunResult:
    """Replays a document from ``export`` without running any step."""
    if not isinstance(document, Mapping) or document.get("format") != _FORMAT:
        raise InvalidArgument(
            "This is not a workflow history. Download one from a workflow's page in the admin."
        )
    try:
        history = History(
            {
                s["id"]: (s["name"], Outcome(*map(s.get, Outcome._fields)))
                for s in document["steps"]
            },
            {
                a["id"]: UnfinishedStep(*map(a.get, UnfinishedStep._fields))
                for a in document["unfinished"]
            },
            {
                s["id"]: s["fingerprint"]
                for s in document["steps"]
                if s.get("fingerprint") is not None
            },
            dict(sorted((s["id"], s["name"]) for s in document.get("superseded", ()))),
        )
        if journal := document.get("journal"):
            history.journal_rows[1] = [list(Entry(*entry)) for entry in journal]
        names = [name for name, *_ in (*history.steps.values(), *history.unfinished.values())]
        if {*map(type, [*history.steps, *history.unfinished, *history.superseded])} - {int} or {
            *map(type, names)
        } - {str}:
            raise TypeError("a step needs a number as its id and text as its name")
        id, name, inputs, format = (document[k] for k in ("id", "name", "inputs", "serialization"))
    except (KeyError, TypeError) as error:
        raise InvalidArgument(f"The history is damaged: {error!r}. Download it again.") from error
    if name not in definitions.workflows:
        raise InvalidArgument(
            f"No workflow is named {name!r}. If it was renamed, keep the old name in aliases=."
        )
    return replay(id, name, inputs, format, history)
