"""Runs the benchmarks and prints them as Markdown, on a private Postgres or on DATABASE_URL."""

import argparse
import os
import signal
import sys
from pathlib import Path

from . import chart, growth, real_work, report, single_calls, soak, table
from .contenders import WRAPPER
from .rows import Group, Result
from .server import server
from .trials import Runner

GROUPS = (real_work.GROUP, table.GROUP, single_calls.GROUP, growth.GROUP, soak.GROUP)


def positive(text: str) -> float:
    if not 0 < (number := float(text)) < float("inf"):
        raise ValueError(text)
    return number


def count(text: str) -> int:
    return int(positive(str(int(text))))


def arguments() -> argparse.Namespace:
    listing = {
        group.name: ", ".join(dict.fromkeys(row.name for row in group.rows)) for group in GROUPS
    }
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=" ".join(f"In {name}: {rows}." for name, rows in listing.items()),
    )
    add = parser.add_argument
    add("names", nargs="*", default=["real"], help="groups or rows (default: real)")
    add("--runs", type=count, default=3, metavar="N", help="trials for each median (default: 3)")
    add("--scale", type=positive, default=1.0, metavar="F", help="multiplies every size")
    add("--only", choices=["ours"], help="leaves out the other contenders")
    add("--json", type=Path, metavar="FILE", help="saves every trial's figures")
    add("--chart", type=Path, metavar="FILE.svg", help="draws the ratios of the real work")
    add("--wrap", metavar="COMMAND", help="prefixes our worker: 'py-spy record -s -o out.svg --'")
    options = parser.parse_args()
    known = {*listing, *(row.name for group in GROUPS for row in group.rows)}
    if unknown := set(options.names) - known:
        parser.error(f"nothing is named {min(unknown)!r}. {parser.epilog}")
    if options.chart and (options.only or not real_work.GROUP.select(options.names)):
        parser.error("--chart needs rows of the real work, with all their contenders")
    for path in (options.json, options.chart):
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return options


def main() -> int:
    options = arguments()
    if options.wrap:
        os.environ[WRAPPER] = options.wrap
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results: dict[Group, list[Result]] = {}
    with server() as postgres:
        runner = Runner(postgres, options.runs, options.scale, only_ours=bool(options.only))
        conditions = report.conditions(postgres, options.runs, options.scale)
        print(conditions, flush=True)
        for group in GROUPS:
            if rows := group.select(options.names):
                results[group] = [runner.measure(row) for row in rows]
                print(f"\n{report.markdown(group, results[group])}", flush=True)
    if options.json:
        options.json.write_text(report.as_json(conditions, results))
    if options.chart:
        options.chart.write_text(chart.draw(results[real_work.GROUP]))
    return 1 if runner.failed else 0


if __name__ == "__main__":
    sys.exit(main())
