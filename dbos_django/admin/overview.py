"""The first page for someone on call: what needs attention, and how much is going through."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

from django.db.models import Q, QuerySet
from django.http import HttpRequest

from ..inspection import stuck, why
from ..inspection.rows import live_workers
from ..inspection.stuck import BLOCKED
from ..models import QueueState
from ..status import Status
from . import backlogs, links, words
from .chart import PERIODS, Chart
from .filters import CRASHING
from .listing import COLUMNS

if TYPE_CHECKING:
    from .workflows import WorkflowAdmin

_CAP = 10_000
_CRASHED = Status.MAX_RECOVERY_ATTEMPTS_EXCEEDED
#: Failures are grouped over this many of the latest.
_GROUPED = 5000


class Tile(NamedTuple):
    label: str
    figure: str
    tone: str
    url: str


class Failures(NamedTuple):
    name: str | None
    step: str | None
    error: str | None
    total: int
    forked: int
    latest_at: int
    latest_id: str
    url: str

    @property
    def unforked(self) -> int:
        return self.total - self.forked


def context(admin: "WorkflowAdmin", request: HttpRequest) -> dict[str, Any]:
    site, now, rows = admin.admin_site, words.now(), admin.get_queryset(request)
    key = request.GET.get("period", "")
    period = PERIODS[key := key if key in PERIODS else "24h"]
    chart = Chart(rows, period, now)
    queues = list(backlogs.survey(now).values())
    failed = rows.filter(status=Status.ERROR, completed_at__gte=chart.since)
    crashed = Q(status=_CRASHED)

    def tile(label: str, tone: str, found: QuerySet[Any], **filters: object) -> Tile:
        count = _count(found)
        url = links.workflows(site, **filters)
        return Tile(label, words.capped(count, _CAP), tone if count else "quiet", url)

    blocked, handed_back = stuck.blocked(rows, now), stuck.handed_back(rows, now)
    troubled = [rows.filter(kind).only(*COLUMNS)[:5] for kind in (BLOCKED, CRASHING, crashed)]
    return {
        "title": "Overview",
        "is_live": True,
        "periods": PERIODS,
        "period_key": key,
        "period": period,
        "tiles": [
            tile("Failed", "bad", failed, status=Status.ERROR, completed_at__gte=chart.since),
            tile("Blocked", "warn", rows.filter(BLOCKED), status="blocked"),
            tile("Crash-looping", "warn", rows.filter(CRASHING), status="crashing"),
            tile("Crashed", "bad", rows.filter(crashed), status=_CRASHED),
            *(
                tile(words.BADGES[status].label, "plain", rows.filter(status=status), status=status)
                for status in (Status.ENQUEUED, Status.PENDING, Status.SUSPENDED, Status.DELAYED)
            ),
        ],
        "chart": chart,
        "failures": _failures(admin, failed, chart.since),
        "grouped": _GROUPED if chart.failed > _GROUPED else None,
        "stuck": [row for kind in troubled for row in kind],
        "blocked": blocked,
        "blocked_why": blocked and why.why_parked(blocked.row),
        "handed_back": handed_back,
        "handed_back_why": handed_back and why.why_parked(handed_back.row),
        "workers": live_workers(now),
        "queues": sorted(queues, key=lambda queue: -queue.depth)[:20],
        "stalled": [queue for queue in queues if queue.problem],
        "sees_queues": links.may_see(site, request, QueueState),
    }


def _count(rows: QuerySet[Any]) -> int:
    return rows.values("pk")[: _CAP + 1].count()


def _failures(admin: "WorkflowAdmin", failed: QuerySet[Any], since: int) -> list[Failures]:
    latest = failed.order_by("-completed_at").values_list(
        "name", "failed_step", "error_type", "was_forked_from", "completed_at", "pk"
    )
    groups = defaultdict(list)
    for row in latest[:_GROUPED]:
        groups[row[:3]].append(row[3:])
    found = []
    for (name, step, error), members in sorted(groups.items(), key=lambda g: -len(g[1]))[:20]:
        url = links.workflows(
            admin.admin_site,
            status=Status.ERROR,
            name=name,
            error_type=error,
            completed_at__gte=since,
            **({"failed_step": step} if step else {"failed_step__isnull": True}),
        )
        forked = sum(member[0] for member in members)
        _, at, id = members[0]
        found.append(Failures(name, step, error, len(members), forked, at, id, url))
    return found
