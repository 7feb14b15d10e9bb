"""What a subcommand is, and what it gives back."""

import time
from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

#: Shows a line while the work goes on, apart from the output.
Progress: TypeAlias = Callable[[str], None]


@dataclass(frozen=True)
class Output:
    #: For ``--json``.
    data: object
    #: For people. Whatever is not printable in a line is escaped when it is written.
    lines: list[str]
    #: If set, the command prints this too and exits with 1.
    failure: str | None = None


class Subcommand(ABC):
    """Its docstring is its help."""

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
