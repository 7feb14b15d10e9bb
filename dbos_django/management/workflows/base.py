"""Defines the base class of subcommands, and the output that they return."""

import time
from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

#: A function that prints a progress line to stderr.
Progress: TypeAlias = Callable[[str], None]


@dataclass(frozen=True)
class Output:
    """A subcommand returns this, and the command prints it as text or as JSON."""

    #: What ``--json`` prints.
    data: object
    #: What is printed otherwise. Control characters are escaped when the lines are written.
    lines: list[str]
    #: If set, the command prints this too and exits with 1.
    failure: str | None = None


class Subcommand(ABC):
    """This is the base class of subcommands. A subclass's docstring is its help text."""

    name: ClassVar[str]

    @abstractmethod
    def add_arguments(self, parser: ArgumentParser) -> None: ...

    @abstractmethod
    def run(self, options: Namespace, progress: Progress) -> Output: ...


def throttled(progress: Progress, seconds: float = 2) -> Progress:
    """Returns a ``Progress`` that drops the lines which come too soon after the last one shown."""
    next_at = time.monotonic()

    def show(line: str) -> None:
        nonlocal next_at
        if time.monotonic() >= next_at:
            next_at = time.monotonic() + seconds
            progress(line)

    return show
