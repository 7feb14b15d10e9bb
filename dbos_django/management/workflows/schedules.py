"""Defines the subcommand that lists the schedules."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from ...features.schedules import editing
from ...features.schedules.info import ScheduleInfo
from ...formatting import stamp
from .base import Output, Progress, Subcommand
from .terminal import table

#: What ``--json`` gives for each. The arguments are left out, since they may be unreadable here.
_KEYS = [field.name for field in fields(ScheduleInfo) if field.name != "stored_arguments"]


def _notes(info: ScheduleInfo) -> str:
    notes = [state for state in ("paused", "removed", "overridden") if getattr(info, state)]
    bounds = [("from", info.start), ("until", info.end)]
    notes += [f"{word} {stamp(moment)}" for word, moment in bounds if moment]
    return ", ".join([*notes, *filter(None, [info.problem])])


class Schedules(Subcommand):
    """Lists the schedules, with their timing and their next run."""

    name = "schedules"

    def add_arguments(self, parser: ArgumentParser) -> None:
        """It has none of its own."""

    def run(self, options: Namespace, progress: Progress) -> Output:
        found = editing.list()
        rows = [
            (s.name, s.workflow, s.cron, s.timezone, s.next_run and stamp(s.next_run), _notes(s))
            for s in found
        ]
        lines = table([("NAME", "WORKFLOW", "WHEN", "ZONE", "NEXT RUN", "NOTES"), *rows])
        data = [{key: getattr(info, key) for key in _KEYS} for info in found]
        return Output(data, lines if found else ["There are no schedules."])
