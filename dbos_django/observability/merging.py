"""Merges the Prometheus registries of a worker's executors into one set of metrics.

Each executor reports what its counters, histograms and summaries have *gained* since its last
report, and the supervisor adds that to its totals. So a total never goes backwards when an executor
ends. A gauge cannot be added up like that, so each live executor's is served under its own label.
"""

import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from prometheus_client.core import Metric
from prometheus_client.samples import Sample

#: The label that tells the executors' gauges apart. Its values are small numbers, and are reused.
PROCESS_LABEL = "dbos_process"
_CUMULATIVE = ("counter", "histogram", "summary")

_Series = tuple[str, frozenset[tuple[str, str]]]


class Family(NamedTuple):
    """A family is a metric without its samples, as the arguments of ``Metric``."""

    name: str
    documentation: str
    type: str
    unit: str


class Report(NamedTuple):
    """A report is what an executor sends to the supervisor."""

    gains: list[tuple[Family, Sample]]
    gauges: list[tuple[Family, Sample]]


def _series(sample: Sample) -> _Series:
    return sample.name, frozenset(sample.labels.items())


def _is_creation_time(family: Family, sample: Sample) -> bool:
    return sample.name == f"{family.name}_created"


class Differ:
    """A differ turns successive readings of one registry into reports."""

    def __init__(self) -> None:
        self._values: dict[_Series, float] = {}

    def report(self, metrics: Iterable[Metric]) -> Report:
        report, values = Report([], []), dict[_Series, float]()
        for metric in metrics:
            family = Family(metric.name, metric.documentation, metric.type, metric.unit)
            values.update((_series(sample), sample.value) for sample in metric.samples)
            for sample in metric.samples:
                if family.type not in _CUMULATIVE or "quantile" in sample.labels:
                    report.gauges.append((family, sample))
                elif _series(sample) not in self._values:
                    report.gains.append((family, sample))
                elif not _is_creation_time(family, sample) and (
                    gain := self._gain(family, sample, values)
                ):
                    report.gains.append((family, sample._replace(value=gain)))
        self._values = values
        return report

    def _gain(self, family: Family, sample: Sample, values: dict[_Series, float]) -> float:
        """A count that has fallen was reset by the project, and has started again from zero."""
        count = series = _series(sample)
        if sample.name == f"{family.name}_sum":  # A sum also falls with a negative observation.
            count = f"{family.name}_count", series[1]
        was_reset = values.get(count, 0) < self._values.get(count, 0)
        return sample.value if was_reset else sample.value - self._values[series]


class Totals:
    """The totals are the metrics of the whole worker. Any thread can use them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sums: dict[_Series, tuple[Family, Sample]] = {}
        self._gauges: dict[int, list[tuple[Family, Sample]]] = {}

    def join(self) -> int:
        """Returns the number under which a new executor's gauges are served."""
        with self._lock:
            process = next(number for number in itertools.count() if number not in self._gauges)
            self._gauges[process] = []
            return process

    def leave(self, process: int) -> None:
        with self._lock:
            del self._gauges[process]

    def add(self, report: Report, process: int | None = None) -> None:
        with self._lock:
            if process is not None:
                self._gauges[process] = report.gauges
            for family, sample in report.gains:
                if (known := self._sums.get(series := _series(sample))) is None:
                    self._sums[series] = family, sample
                elif not _is_creation_time(family, sample):
                    self._sums[series] = (
                        family,
                        sample._replace(value=known[1].value + sample.value),
                    )

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            samples = list(self._sums.values())
            for process, gauges in self._gauges.items():
                label = {PROCESS_LABEL: str(process)}
                samples += [
                    (of, gauge._replace(labels=gauge.labels | label)) for of, gauge in gauges
                ]
        metrics: dict[str, Metric] = {}
        for family, sample in samples:
            if family.name not in metrics:
                metrics[family.name] = Metric(*family)
            metrics[family.name].samples.append(sample)
        yield from metrics.values()
