"""Results as Markdown for people, and as JSON for programs."""

import json
import os
import platform
from importlib.metadata import version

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
    lines = [(*group.headings, "Ratio", "Goal", "Met"), ("---", *["--:"] * 4, "---")]
    lines += map(_cells, results)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cells(result: Result) -> tuple[str, ...]:
    row, score = result.row, result.score

    def cell(reading: Reading, labelled: bool = False) -> str:
        value = result.median(reading)
        text = "-" if value is None else reading.format(value)
        return f"{reading.trial.entrant.label} {text}" if labelled else text

    return (
        row.title,
        cell(row.subject),
        ", ".join(cell(reading, len(row.baselines) > 1) for reading in row.baselines),
        "-" if score is None else row.goal.pattern.format(score),
        str(row.goal),
        "-" if score is None else "yes" if row.goal.is_met(score) else "no",
    )


def as_json(conditions: str, results: dict[Group, list[Result]]) -> str:
    groups = {group.name: list(map(_entry, found)) for group, found in results.items()}
    return json.dumps({"conditions": conditions, **groups}, indent=2, ensure_ascii=False) + "\n"


def _entry(result: Result) -> dict[str, object]:
    row, score = result.row, result.score
    subject, *baselines = (
        {
            "contender": reading.trial.entrant.label,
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
