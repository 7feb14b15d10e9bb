"""Builds the cards on a workflow's page that show how far its calls of ``dbos.map`` have got."""

import math
from typing import NamedTuple

from django.contrib.admin import AdminSite

from ..inspection.maps import MapSummary
from ..models import WorkflowStatus
from ..status import LIVE, Status
from . import links
from .timeline import Timeline

_BAR_WIDTH = 1000


class MapCard(NamedTuple):
    """A map card has a map's counts, a bar for them, and links to its items."""

    summary: MapSummary
    done_width: int
    failed_width: int
    #: True while failed items wait for an operator.
    is_holding: bool
    url: str
    failed_url: str | None


def cards(site: AdminSite, timeline: Timeline) -> list[MapCard]:
    """A map whose items have all succeeded needs no more than its row among the steps."""
    summaries = [step.map for step in timeline.steps if step.map]
    return [_card(site, timeline.row, each) for each in summaries if each.done < each.total]


def _card(site: AdminSite, row: WorkflowStatus, summary: MapSummary) -> MapCard:
    scale = _BAR_WIDTH / max(summary.total, 1)
    is_open = summary.on_error == "hold" and row.status in LIVE
    failed_url = links.workflows(site, call_id=summary.id, status=Status.ERROR)
    return MapCard(
        summary,
        done_width=math.floor(summary.done * scale),
        failed_width=math.ceil(summary.failed * scale),  # So that even one failure shows.
        is_holding=is_open and summary.retryable > 0,
        url=links.workflows(site, call_id=summary.id),
        failed_url=failed_url if summary.retryable else None,
    )
