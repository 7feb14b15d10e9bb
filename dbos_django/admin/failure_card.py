"""Builds what leads the page of a failed workflow: where the failure began, and how to go on."""

from typing import Any

from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from ..inspection import failure_path, stuck
from ..inspection.failure_path import Hop
from ..models import WorkflowStatus
from ..status import BUILT_IN, Status
from . import display, step_words, stored_values
from .access import Access
from .base import ConsoleAdmin
from .retry_action import Retry

_STEPS_NAMED = 10


def failure(
    admin: ConsoleAdmin, request: HttpRequest, access: Access, path: list[Hop]
) -> dict[str, Any] | None:
    if not path:
        return None
    row, origin = path[0].row, path[-1]
    # A retry is refused if it would continue one of these, so the page does not recommend it.
    compensated = next((hop.row for hop in path if hop.row.undo_id), None)
    cancelled = origin.row.status == Status.CANCELLED and origin.row.reason is None
    # It was blocked without an exception, so a retry with the same code would only block again.
    needs_other_code = stuck.is_blocked(row) and row.error_type is None
    advice = None
    if compensated:
        advice = step_words.sentence(
            _("It cannot be retried, because the compensations of %(workflow)s have begun. "
              "Rewind or fork it instead."),
            workflow=_link(admin, compensated),
        )  # fmt: skip
    elif cancelled:
        advice = step_words.sentence(
            _("Resume %(workflow)s before you retry this."), workflow=_link(admin, origin.row)
        )
    error = None
    if access.can_view_payloads(row):
        error = stored_values.error_of(row)
    return {
        "where": _where(admin, origin, is_own=len(path) == 1),
        "path": path if len(path) > 1 else [],
        "error": error,
        "advice": advice,
        "retry_url": None if advice or needs_other_code else _retry_url(admin, request, row),
    }


def failed_undo(
    admin: ConsoleAdmin, request: HttpRequest, undo: WorkflowStatus | None
) -> dict[str, Any] | None:
    """Describes an undo workflow that will not finish by itself."""
    if undo is None or display.undo_badge(undo).tone != "bad":
        return None
    return {
        "row": undo,
        "steps": failure_path.failed_steps(undo.pk, _STEPS_NAMED),
        "retry_url": _retry_url(admin, request, undo),
    }


def _retry_url(admin: ConsoleAdmin, request: HttpRequest, row: WorkflowStatus) -> str | None:
    allowed = stuck.is_retryable(row) and Retry.permitted(admin, request, row)
    return admin.url(Retry.name, row.pk) if allowed else None


def _link(admin: ConsoleAdmin, row: WorkflowStatus) -> SafeString:
    return format_html('<a href="{}">{}</a>', admin.url("change", row.pk), row.pk)


def _where(admin: ConsoleAdmin, origin: Hop, *, is_own: bool) -> SafeString | None:
    """Says where the failure began. It is None if there is no exception to trace."""
    row, name = origin.row, origin.step_name
    if row.error_type is None or row.status == Status.CANCELLED:
        text = "" if is_own else _("The failure began in %(workflow)s, whose status is %(status)s.")
    elif name is None:
        text = (
            _("The failure began in its own code, outside any step.")
            if is_own
            else _("The failure began in the code of %(workflow)s, outside any step.")
        )
    elif name.startswith(BUILT_IN):
        text = (
            _("The failure began at “%(step)s”.")
            if is_own
            else _("The failure began at “%(step)s” in %(workflow)s.")
        )
    else:
        text = (
            _("The failure began in the step %(step)s.")
            if is_own
            else _("The failure began in the step %(step)s of %(workflow)s.")
        )
    parts = {"workflow": _link(admin, row), "status": display.badge(row).html()}
    return step_words.sentence(text, step=step_words.title(name or ""), **parts) if text else None
