"""Says where the live workflows of one function stand: after which step, and waiting for what."""

from collections import Counter
from typing import Any, NamedTuple

from django.db.models import Case, OuterRef, Q, QuerySet, Subquery, TextField, Value, When
from django.db.models.fields.json import KT
from django.db.models.functions import Coalesce

from ..models import OperationOutput
from ..status import BUILT_IN, Reason, Status
from . import labels, stuck
from .function_stats import sample

#: Finding a position takes a look at the history, so with more live workflows they are sampled.
SAMPLE_SIZE = 10_000
#: These have no history to look at.
_NOT_BEGUN = Q(
    status__in=[Status.ENQUEUED, Status.DELAYED],
    started_at_epoch_ms=None,
    forked_from=None,
    claims=0,
)
BLOCKED = "blocked"


class Position(NamedTuple):
    """A position is a place in a function's code, as far as a workflow's rows can tell."""

    #: The workflow's status, or ``BLOCKED``.
    state: str
    #: The latest of the project's own steps and child workflows in its history.
    after: str = ""
    #: The code of the cause that it waits for, and that cause's topic, key or step. Ids are left
    #: out, because they differ from one workflow to the next.
    wait: str = ""
    subject: str = ""


def _text(*choices: Any) -> Coalesce:
    return Coalesce(*choices, Value(""), output_field=TextField())


def _columns() -> dict[str, Any]:
    """Returns an expression for each field of a position."""
    history = OperationOutput.objects.filter(workflow_uuid=OuterRef("pk"))
    own = history.exclude(function_name__startswith=BUILT_IN).order_by("-function_id")
    latest = Subquery(own.values("function_name")[:1])
    waiting = Q(status=Status.SUSPENDED, reason=Reason.WAITING)
    fields = ("topic", "key", "step", "name", "parts__0__topic")
    return {
        "at_state": _text(Case(When(stuck.BLOCKED, then=Value(BLOCKED))), "status"),
        "at_after": _text(Case(When(_NOT_BEGUN, then=Value("", TextField())), default=latest)),
        "at_wait": _text(Case(When(waiting, then=KT("cause__code")))),
        "at_subject": _text(Case(When(waiting, then=_text(*(KT(f"cause__{f}") for f in fields))))),
    }


class Positions(NamedTuple):
    """This holds how many live workflows stand at each position."""

    counts: Counter[Position]
    total: int
    #: True if the counts, apart from that of the backlog, are scaled up from a random sample.
    is_sampled: bool


def count(rows: QuerySet[Any]) -> Positions:
    live = rows.filter(labels.FILTERS["live"]).order_by()
    backlog = _NOT_BEGUN & Q(status=Status.ENQUEUED)
    # A backlog can be huge, and needs only counting. The unary plus drops a count of zero.
    counts = +Counter({Position(Status.ENQUEUED): rows.filter(backlog).count()})
    others, columns = live.exclude(backlog), _columns().values()
    found = Counter(others.values_list(*columns)[: SAMPLE_SIZE + 1])
    total = found.total()
    if is_sampled := total > SAMPLE_SIZE:
        total = others.count()
        found = Counter(sample(others, total, SAMPLE_SIZE).values_list(*columns))
    everything, scale = counts.total() + total, total / max(found.total(), 1)
    counts.update({Position(*fields): round(n * scale) for fields, n in found.items()})
    return Positions(counts, everything, is_sampled)


def standing_at(rows: QuerySet[Any], position: Position) -> QuerySet[Any]:
    """Narrows workflows to those at this position."""
    columns = _columns()
    found: QuerySet[Any] = rows.filter(labels.FILTERS["live"]).alias(**columns)
    return found.filter(**dict(zip(columns, position, strict=True)))
