"""Running trials: contenders take turns, each time in a new process on a new database."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pkgutil import resolve_name

from .contenders import DATABASE, Entrant
from .contenders.base import Contender
from .rows import Figures, Result, Row, Trial
from .server import Server


class Runner:
    def __init__(self, server: Server, runs: int, scale: float, *, only_ours: bool) -> None:
        self._server, self._runs, self._scale, self._only_ours = server, runs, scale, only_ours
        self._templates: dict[Entrant | Trial, str] = {}
        self._figures: defaultdict[Trial, list[Figures]] = defaultdict(list)
        self.failed: set[Trial] = set()

    def measure(self, row: Row) -> Result:
        trials = [r.trial for r in row.readings if r.trial.entrant.is_ours or not self._only_ours]
        for run in range(self._runs):
            for trial in trials:
                if len(self._figures[trial]) == run and not (run and trial.once):
                    self._try(row, trial)
        return Result(row, {r: [f[r.figure] for f in self._figures[r.trial]] for r in row.readings})

    def _try(self, row: Row, trial: Trial) -> None:
        """One failure voids all of a trial's runs, and the other trials go on."""
        if trial in self.failed:
            return
        began = time.monotonic()
        try:
            figures, database = self._run(trial)
        except Exception:
            self.failed.add(trial)
            self._figures[trial].clear()
            outcome = f"FAILED\n{traceback.format_exc()}"
        else:
            self._server.drop(database)
            self._figures[trial].append(figures)
            outcome = ", ".join(f"{name} {value:,.6g}" for name, value in figures.items())
        took = time.monotonic() - began
        who = f"{'tuned ' if trial.entrant.tuning else ''}{trial.entrant.label}"
        print(f"{row.name}, {who} ({took:.0f} s): {outcome}", file=sys.stderr)

    def _run(self, trial: Trial) -> tuple[Figures, str]:
        untuned = trial.entrant._replace(tuning=None)
        database = self._server.create(self._template(trial.after or untuned))
        size = max(round(trial.size * self._scale), 1)
        return self._spawn(trial.entrant, database, trial.measure, size), database

    def _template(self, source: Entrant | Trial) -> str:
        if source not in self._templates:
            if isinstance(source, Trial):
                _, database = self._run(source)
            else:
                database = self._server.create()
                self._spawn(source, database, _install, 0)
            self._templates[source] = database
        return self._templates[source]

    def _spawn(
        self, entrant: Entrant, database: str, measure: Callable[..., Figures], size: int
    ) -> Figures:
        conninfo = self._server.conninfo(database)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_in_process, entrant, conninfo, measure, size).result()


def _install(contender: Contender, size: int) -> Figures:
    contender.install()
    return {}


def _in_process(
    entrant: Entrant, conninfo: str, measure: Callable[..., Figures], size: int
) -> Figures:
    # Unwinding is what stops the workers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ[DATABASE] = conninfo
    contender = resolve_name(entrant.path)()
    contender.tuning = entrant.tuning
    return measure(contender, size)
