"""The words in which a benchmark is declared: trials, readings of them, rows and goals."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from statistics import median
from typing import Literal, TypeAlias

from .contenders import Entrant

#: What one trial found, by name: "rate", "seconds", "megabytes"...
Figures: TypeAlias = dict[str, float]

_UNITS = {
    "rate": "{:,.0f}/s",
    "seconds": "{:,.3f} s",
    "milliseconds": "{:,.2f} ms",
    "megabytes": "{:,.1f} MB",
    "queries": "{:,.1f}/s",
    "count": "{:,.0f}",
}


@dataclass(frozen=True, eq=False)
class Trial:
    """``measure(contender, size)``, in a new process on a new database. Rows may share one."""

    entrant: Entrant
    measure: Callable[..., Figures]
    size: int
    #: Runs once, and every database of this trial is a copy of the one that it leaves.
    after: "Trial | None" = None
    #: It is too long to repeat, or it counts something that noise does not move.
    once: bool = False

    def __getitem__(self, figure: str) -> "Reading":
        return Reading(self, figure)


@dataclass(frozen=True)
class Reading:
    trial: Trial
    #: Its last word is its unit.
    figure: str

    def format(self, value: float) -> str:
        return _UNITS[self.figure.split()[-1]].format(value)


@dataclass(frozen=True)
class Goal:
    """A bound on how a row's subject compares with its baseline."""

    #: None if the comparison is only shown.
    bound: float | None
    is_ceiling: bool = False
    compare: Callable[[float, float], float] = lambda subject, baseline: subject / baseline
    pattern: str = "{:.2f}x"

    def is_met(self, score: float) -> bool | None:
        if self.bound is None:
            return None
        return score <= self.bound if self.is_ceiling else score >= self.bound

    def __str__(self) -> str:
        if self.bound is None:
            return "-"
        times = "x" if self.pattern.endswith("x") else ""
        return f"{'≤' if self.is_ceiling else '≥'} {self.bound:g}{times}"


def at_least(times: float | None) -> Goal:
    return Goal(times)


def at_most(times: float) -> Goal:
    return Goal(times, is_ceiling=True)


def sooner(times: float) -> Goal:
    return Goal(times, compare=lambda subject, baseline: baseline / subject)


def adds_at_most(amount: float) -> Goal:
    return Goal(amount, True, lambda subject, baseline: subject - baseline, "{:+.1f}")


class Row:
    """Of several baselines, the one that is hardest to beat counts."""

    def __init__(
        self, name: str, title: str, goal: Goal, subject: Reading, *baselines: Reading
    ) -> None:
        self.name, self.title, self.goal = name, title, goal
        self.subject, self.baselines = subject, baselines
        self.readings = (subject, *baselines)
        self.peer = baselines[0].trial.entrant.label


@dataclass(frozen=True)
class Group:
    name: str
    #: For the columns before the last ratio.
    headings: tuple[str, ...]
    rows: tuple[Row, ...]
    #: "peers" gives each baseline a column. "pairs" puts two rows of one name on one line.
    layout: Literal["plain", "peers", "pairs"] = "plain"

    def select(self, names: Collection[str]) -> list[Row]:
        return [row for row in self.rows if self.name in names or row.name in names]


@dataclass(frozen=True)
class Result:
    row: Row
    #: Empty for a trial that failed or was left out.
    samples: dict[Reading, list[float]]

    def median(self, reading: Reading) -> float | None:
        return median(self.samples[reading]) if self.samples[reading] else None

    @property
    def score(self) -> float | None:
        return self.score_against(*self.row.baselines)

    def score_against(self, *baselines: Reading) -> float | None:
        samples = [self.samples[reading] for reading in (self.row.subject, *baselines)]
        if not all(samples):
            return None
        goal = self.row.goal
        subject, *others = map(median, samples)
        worst = max if goal.is_ceiling else min
        return worst(goal.compare(subject, other) for other in others)
