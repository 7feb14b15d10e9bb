"""A workflow's history as a JSON document, and checking one against today's code."""

from collections.abc import Mapping
from typing import Any

from ..errors import InvalidArgument
from ..execution import registry
from ..execution.replay import replay
from ..execution.stops import Stop
from ..store import endings, history, listing
from ..store.history import Attempt, History
from ..store.outcomes import Outcome
from ..store.session import Session

_FORMAT = "dbos_django.history/1"


def export(id: str) -> dict[str, Any]:
    """Holds the inputs and every step's result, in their stored form."""
    row = listing.workflows().filter(pk=id).first()
    if row is None:
        raise endings.not_found(id)
    past = history.read(Session(), [id])[id]
    return {
        "format": _FORMAT,
        "id": id,
        "name": row.name,
        "status": row.status,
        "inputs": listing.inputs([id]).get(id),
        "serialization": row.serialization,
        "steps": [
            {"id": position, "name": name, **outcome._asdict()}
            for position, (name, outcome) in sorted(past.steps.items())
        ],
        "unfinished": [
            {"id": position, **attempt._asdict()}
            for position, attempt in sorted(past.unfinished.items())
            if position not in past.steps
        ],
    }


def replay_exported(document: Mapping[str, Any]) -> Stop:
    if not isinstance(document, Mapping) or document.get("format") != _FORMAT:
        raise InvalidArgument(
            "This is no workflow history. Download one from a workflow's page in the admin."
        )
    try:
        past = History(
            {
                s["id"]: (s["name"], Outcome(*map(s.get, Outcome._fields)))
                for s in document["steps"]
            },
            {a["id"]: Attempt(*map(a.get, Attempt._fields)) for a in document["unfinished"]},
        )
        id, name, inputs, format = (document[k] for k in ("id", "name", "inputs", "serialization"))
    except (KeyError, TypeError) as error:
        raise InvalidArgument(f"The history is damaged: {error!r}. Download it again.") from error
    if name not in registry.workflows:
        raise InvalidArgument(
            f"No workflow is named {name!r}. If it was renamed, keep the old name in aliases=."
        )
    return replay(id, name, inputs, format, past)
