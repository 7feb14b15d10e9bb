"""Says what one user may see of the workflows that a page refers to."""

from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest

from ..models import WorkflowStatus


class Access:
    """This asks the workflows' model admin, whose methods a project may override.

    A workflow's page also shows its children, and they can be hidden although it is not.
    """

    def __init__(self, admin: Any, request: HttpRequest) -> None:
        self._admin, self._request = admin, request
        #: The workflows that the user may list, without the columns that can be large.
        self.workflows: QuerySet[WorkflowStatus] = admin.get_queryset(request).defer(
            "attributes", "context", "blocked_by"
        )

    def can_view(self, row: WorkflowStatus) -> bool:
        return bool(self._admin.has_view_permission(self._request, row))

    def can_view_payloads(self, row: WorkflowStatus) -> bool:
        return bool(self._admin.has_payloads_permission(self._request, row))

    def find(self, id: str | None) -> WorkflowStatus | None:
        """Returns the workflow with this id, if it exists and the user may open its page."""
        row = self.workflows.filter(pk=id).first() if id else None
        return row if row and self.can_view(row) else None

    def undo_of(self, row: WorkflowStatus) -> WorkflowStatus | None:
        return self.find(row.undo_id)
