"""Defines the ``redact`` subcommand."""

from argparse import Namespace
from typing import Any

from ...features.redaction import redacting
from ...formatting import counted
from .base import Output
from .bulk import BulkSubcommand, Targets, first_few


class Redact(BulkSubcommand):
    """Removes the payloads of ended workflows, and keeps names, times and outcomes."""

    name = "redact"

    def changes(self, options: Namespace) -> dict[str, Any]:
        return {}

    def dry_run(self, ids: list[str], changes: dict[str, Any]) -> Output:
        return super().dry_run(ids, {"children": True})

    def apply(self, targets: Targets, **changes: Any) -> Output:
        redacted, skipped = redacting.redact(targets)
        found = None if isinstance(targets, list) else targets.schedules_to_erase()
        schedules = sorted(schedule.name for schedule in found or ())
        lines = [f"Redacted {counted(redacted, 'workflow')}."]
        if skipped:
            lines += ["Live, or needed by a live workflow, so left alone:", *first_few(skipped)]
        if schedules:
            lines += ["Schedules with this subject, which keep their arguments:"]
            lines += first_few(schedules)
        data = {"redacted": redacted, "skipped": skipped, "schedules": schedules}
        failure = "Some payloads remain. Run it again once those have ended or been deleted."
        return Output(data, lines, failure if skipped or schedules else None)
