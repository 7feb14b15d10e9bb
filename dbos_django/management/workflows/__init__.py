"""The parts of ``manage.py workflows``."""

from . import changing, checking, health, pruning, reading, starting
from .base import Subcommand

SUBCOMMANDS: list[Subcommand] = [
    reading.List(),
    reading.Show(),
    reading.Export(),
    starting.Start(),
    starting.Send(),
    changing.Retry(),
    changing.Cancel(),
    changing.Resume(),
    changing.Fork(),
    changing.Rewind(),
    changing.Delete(),
    changing.SetDelay(),
    changing.SetAttributes(),
    pruning.Prune(),
    checking.Check(),
    health.Health(),
]
