"""Results as Markdown for people, and as JSON for programs."""

import json
import os
import platform
from importlib.metadata import version
from itertools import groupby

import psutil

from .rows import Group, Reading, Result
from .server import Server


def conditions(server: Server, runs: int, scale: float) -> str:
    return (
        f"{os.cpu_count()} cores ({platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GB, Python {platform.python_version()}, "
        f"Django {version('django')}, Postgres {server.setting('server_version')} with fsync "
        f"{server.setting('fsync')}. Medians of up to {runs} runs, at scale {scale:g}."
    )


def markdown(group: Group, results: list[Result]) -> str:
    headings = [*group.headings, "Ratio", "Goal", "Met"]
    lines = [headings, ["---", *["--:"] * (len(headings) - 2), "---"]]
    for _, same_name in groupby(results, lambda result: result.row.name):
        lines += _LAYOUTS[group.layout](list(same_name))
    padded = (line + [""] * (len(headings) - len(line)) for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def _plain(results: list[Result]) -> list[list[str]]:
    return [[result.row.title, *_comparison(result)] for result in results]


def _pairs(results: list[Result]) -> list[list[str]]:
    return [[results[0].row.title, *(cell for result in results for cell in _comparison(result))]]


def _peers(results: list[Result]) -> list[list[str]]:
    """A line for each peer. Only the first has the title and our figure."""
    first = results[0]
    ours = [first.row.title, _figure(first, first.row.subject)]
    return [[*(ours if result is first else ["", ""]), *_peer(result)] for result in results]


def _peer(result: Result) -> list[str]:
    """The first ratio is to the peer's defaults, and the second is to the faster of its runs."""
    default, tuned = result.row.baselines
    score = result.score_against(default)
    return [
        result.row.peer,
        _figure(result, default),
        "-" if score is None else result.row.goal.pattern.format(score),
        _figure(result, tuned),
        *_verdict(result),
    ]


_LAYOUTS = {"plain": _plain, "pairs": _pairs, "peers": _peers}


def _comparison(result: Result) -> list[str]:
    return [*(_figure(result, reading) for reading in result.row.readings), *_verdict(result)]


def _figure(result: Result, reading: Reading) -> str:
    value = result.median(reading)
    return "-" if value is None else reading.format(value)


def _verdict(result: Result) -> list[str]:
    goal, score = result.row.goal, result.score
    if score is None:
        return ["-", str(goal), "-"]
    met = {True: "yes", False: "no", None: "-"}[goal.is_met(score)]
    return [goal.pattern.format(score), str(goal), met]


def as_json(conditions: str, results: dict[Group, list[Result]]) -> str:
    groups = {group.name: list(map(_entry, found)) for group, found in results.items()}
    return json.dumps({"conditions": conditions, **groups}, indent=2, ensure_ascii=False) + "\n"


def _entry(result: Result) -> dict[str, object]:
    row, score = result.row, result.score
    subject, *baselines = (
        {
            "contender": reading.trial.entrant.label,
            "tuning": tuning._asdict() if (tuning := reading.trial.entrant.tuning) else None,
            "figure": reading.figure,
            "median": result.median(reading),
            "samples": result.samples[reading],
        }
        for reading in row.readings
    )
    return {
        "name": row.name,
        "title": row.title,
        "subject": subject,
        "baselines": baselines,
        "score": score,
        "goal": str(row.goal),
        "met": None if score is None else row.goal.is_met(score),
    }
