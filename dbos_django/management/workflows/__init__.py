"""Holds the subcommands of ``manage.py workflows``. To add one, list it in ``SUBCOMMANDS``."""

from . import (
    check,
    fork_and_rewind,
    health,
    lifecycle,
    list_and_show,
    prune,
    redact,
    schedules,
    start_and_send,
)
from .base import Subcommand

SUBCOMMANDS: list[Subcommand] = [
    list_and_show.List(),
    list_and_show.Show(),
    list_and_show.Export(),
    start_and_send.Start(),
    start_and_send.Send(),
    lifecycle.Retry(),
    lifecycle.Cancel(),
    lifecycle.Resume(),
    fork_and_rewind.Fork(),
    fork_and_rewind.Rewind(),
    lifecycle.Delete(),
    redact.Redact(),
    lifecycle.SetDelay(),
    lifecycle.SetAttributes(),
    schedules.Schedules(),
    prune.Prune(),
    check.Check(),
    health.Health(),
]
