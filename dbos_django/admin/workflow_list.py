"""Fetches one page of the workflow list, at a cost that does not grow with the table."""

from typing import Any

from django.contrib.admin import AdminSite
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import F, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from ..models import WorkflowStatus
from ..status import Status
from . import deletions, display, links, search
from .base import ConsoleList
from .filters import TimeFilter

#: Counting stops this many rows past the start of the page.
COUNT_CAP = 1000
#: The list first searches only this many of the newest workflows.
RECENT_LIMIT = 50_000
#: The query parameter that makes the list search older workflows too.
SEARCH_ALL = "deep"
# With one of these, an index finds all matches, however old.
_INDEXED_FILTERS = {"parent_workflow_id", "call_id", "forked_from", "attribute"}
#: The filters that are set by links on other pages and have no place in the sidebar.
LINK_FILTERS = {
    "parent_workflow_id": _("Children of"),
    "call_id": _("Items of the map"),
    "forked_from": _("Forks of"),
    "error_type": _("Exception"),
    "failed_step": _("Failed in"),
    "failed_step__isnull": _("Failed outside any step"),
    "was_forked_from": _("Has been forked"),
    "completed_at__gte": _("Ended since"),
    "schedule_name": _("Schedule"),
    "executor_id": _("Worker"),
    "queue_partition_key": _("Partition"),
}

#: The columns that a row in a list needs. The others can be large, so they are not fetched.
LIST_COLUMNS = (
    "status", "name", "queue_name", "queue_partition_key", "created_at", "completed_at", "reason",
    "detail", "cause",
    "error_type", "failed_step", "delay_until_epoch_ms", "recovery_attempts", "undo_id",
    "was_forked_from", "forked_from", "suspend_key", "subjects", "application_name",
    "application_version", "executor_id", "started_at_epoch_ms", "is_debounced", "outages",
    "updated_at", "parent_workflow_id", "call_id", "redacted_at",
)  # fmt: skip


def newest_first(queryset: QuerySet[Any]) -> QuerySet[Any]:
    """Sorts rows that are found through some index other than the one on ``created_at``.

    Adding zero hides the column from the planner. It would otherwise scan that index in the hope of
    early matches, and read the whole table when the matches are old or few.
    """
    return queryset.order_by((F("created_at") + 0).desc(), "-position")


def visible_workflows(site: AdminSite, request: HttpRequest) -> Any:
    """Returns the workflows that the user may see on this site, or None without the permission."""
    if not links.may_see(site, request, WorkflowStatus):
        return None
    return site.get_model_admin(WorkflowStatus).get_queryset(request).only(*LIST_COLUMNS)


class WorkflowList(ConsoleList):
    """This changelist caps its count, and searches only recent workflows unless an index helps."""

    #: If older workflows were skipped, this is the creation time of the oldest one searched.
    searched_since: int | None = None

    def get_filters_params(self, params: Any = None) -> dict[str, Any]:
        found = super().get_filters_params(params)
        found.pop(SEARCH_ALL, None)
        return found

    def get_ordering(self, request: HttpRequest, queryset: QuerySet[Any]) -> list[Any]:
        return ["-created_at", "-position"]

    def get_results(self, request: HttpRequest) -> None:
        size = self.list_per_page
        if not 1 <= self.page_num <= 10**6:
            raise IncorrectLookupParameters
        first = (self.page_num - 1) * size
        ids = self._ids(request, slice(first, first + COUNT_CAP + 1))
        rows = self.root_queryset.only(*LIST_COLUMNS).in_bulk(ids[:size])
        self.result_list = [rows[id] for id in ids[:size] if id in rows]
        self.is_past_the_end = first > 0 and not ids
        self.first_page_url = self.get_query_string({"p": None})
        self.result_count = first + min(len(ids), COUNT_CAP) if ids else 0
        more = len(ids) > COUNT_CAP or self.searched_since is not None
        self.count_label = display.number(self.result_count) + "+" * more
        self.has_more = more or self.result_count > len(self.result_list)
        self.full_result_count = None
        self.show_full_result_count = self.can_show_all = False
        self.show_admin_actions = True
        self.multi_page = first > 0 or len(ids) > size
        self.newer_url = self.get_query_string({"p": self.page_num - 1}) if first else None
        self.older_url = self.get_query_string({"p": self.page_num + 1}) if ids[size:] else None
        self.first_shown, self.last_shown = first + 1, first + len(self.result_list)
        self.search_all_url = self.get_query_string({SEARCH_ALL: 1})
        self.exact = self.root_queryset.only(*LIST_COLUMNS).filter(pk=self.query.strip()).first()
        is_missing = self.query.strip() and not self.exact and not ids
        self.deletion = is_missing and deletions.note(self.model_admin, request, self.query.strip())
        self.chips = self._chips()
        self.model_admin.prepare(self.result_list)

    def _ids(self, request: HttpRequest, window: slice) -> list[str]:
        matches = self.queryset.values_list("pk", flat=True)
        if (searched_since := self._start_of_recent(request)) is None:
            return list(matches[window])
        recent = list(matches.filter(created_at__gte=searched_since)[window])
        if len(recent) > COUNT_CAP:
            return recent
        if self._is_indexed() or SEARCH_ALL in self.params:
            return list(newest_first(matches)[window])
        self.searched_since = searched_since
        return recent

    def _start_of_recent(self, request: HttpRequest) -> int | None:
        """Returns the creation time of the oldest recent workflow, or None if all are recent."""
        rows = WorkflowStatus.objects.order_by("-created_at").values_list("created_at", flat=True)
        for spec in self.filter_specs:
            if isinstance(spec, TimeFilter):
                rows = spec.queryset(request, rows)
        return rows[RECENT_LIMIT : RECENT_LIMIT + 1].first()

    def _is_indexed(self) -> bool:
        """Returns whether an index can find every match of the current filters."""
        given = {key.removesuffix("__exact"): value for key, value in self.params.items() if value}
        by_status = given.get("status", Status.SUCCESS) != Status.SUCCESS
        by_search = bool(term := self.query.strip()) and not search.matching_names(term)
        return by_status or by_search or not _INDEXED_FILTERS.isdisjoint(given)

    def _chips(self) -> list[tuple[object, str, str]]:
        """Returns a label, a value and a removal URL for each active filter of ``LINK_FILTERS``."""
        return [
            (LINK_FILTERS[name], _chip_value(name, value), self.get_query_string({key: None}))
            for key, value in self.params.items()
            if (name := key.removesuffix("__exact")) in LINK_FILTERS
        ]


def _chip_value(name: str, value: str) -> str:
    if name == "completed_at__gte" and value.isdecimal() and len(value) < 15:
        return display.format_time(int(value))
    return str({"True": _("yes"), "False": _("no")}.get(value, value))
