"""Defines ``check``, which tests whether this code can continue the live workflows."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from django.db.models import Count, Min

from ... import context, serialization
from ...conf import config
from ...engine import definitions
from ...engine.dry_run import replay
from ...engine.run_results import Blocked, Failed, Released
from ...errors import BadSignature, CodeChanged, SerializationError
from ...features.queues import run_time
from ...features.schedules import ticks
from ...formatting import counted
from ...inspection import clock, export, workers
from ...inspection.export import Recording
from ...inspection.workers import Requirements
from ...models import Notification, Schedule, Worker, WorkflowQuerySet
from ...status import INTERNAL_QUEUE, StepName
from . import filters
from .base import Output, Progress, Subcommand, throttled

_BATCH = 200
_EXAMPLES = 3
#: A finding's text begins with a verb in the singular. These are the plural forms.
_PLURALS = {"diverges": "diverge", "needs": "need", "has": "have", "is": "are", "waits": "wait"}


class Finding(NamedTuple):
    """A finding is one kind of problem with the workflows of one name."""

    name: str
    text: str
    #: False for a mere note, such as a failure that the workflow may well intend.
    fails: bool = True


class Check(Subcommand):
    """Replays live workflows against this code, changing nothing. Exits with 1 on a problem."""

    name = "check"

    def add_arguments(self, parser: ArgumentParser) -> None:
        filters.add_filters(parser)

    def run(self, options: Namespace, progress: Progress) -> Output:
        rows = filters.selected(options)
        rows = rows if options.status else rows.live()
        counts: defaultdict[Finding, int] = defaultdict(int)
        examples: defaultdict[Finding, list[str]] = defaultdict(list)
        for finding, count, example in chain(_find_unserved(rows), _find_unreadable(rows, options)):
            counts[finding] += count
            examples[finding].append(example)
        ids = list(_claimable_by_this_code(rows).values_list("pk", flat=True))
        show = throttled(progress)
        for start in range(0, len(ids), _BATCH):
            for recording in export.read(ids[start : start + _BATCH]):
                if problem := _replay_one(recording):
                    counts[problem] += 1
                    examples[problem].append(recording.id)
            if start + _BATCH < len(ids):
                show(f"Replayed {start + _BATCH:,} of {len(ids):,} ...")

        findings: list[dict[str, Any]] = []
        lines = []
        for finding in sorted(counts, key=lambda f: (not f.fails, -counts[f], f)):
            count, some = counts[finding], sorted(examples[finding])[:_EXAMPLES]
            summary = _summarize(finding, count)
            findings.append(
                {"name": finding.name, "count": count, "summary": summary, "examples": some}
                | {"fails": finding.fails}
            )
            lines += [summary if finding.fails else f"Note: {summary}", f"  e.g. {', '.join(some)}"]
        problems = sum(finding.fails for finding in counts)
        lines.append(f"Replayed {counted(len(ids), 'workflow')}.{' All fit.' * (not problems)}")
        data = {"ok": not problems, "replayed": len(ids), "findings": findings}
        return Output(data, lines, f"Found {counted(problems, 'problem')}." if problems else None)


def _summarize(finding: Finding, count: int) -> str:
    verb, _, rest = finding.text.partition(" ")
    verb = verb if count == 1 else _PLURALS.get(verb, verb)
    return f"{counted(count, f'{finding.name} run')} {verb} {rest}"


def _claimable_by_this_code(rows: WorkflowQuerySet) -> WorkflowQuerySet:
    """Selects the workflows that a worker with this code and these settings would claim."""
    rows = rows.filter(name__in=list(definitions.workflows))
    if (version := config().app_version) is None:
        return rows
    return rows.filter(application_version=version) | rows.filter(application_version=None)


def _replay_one(recording: Recording) -> Finding | None:
    id, name, _, inputs, format, history = recording
    if name not in definitions.workflows:
        return None  # Another workflow has reused the id since the ids were read.
    try:
        definitions.workflows[name].check_arguments(*serialization.load_arguments(inputs, format))
        # A replay compares only the position of a compensation, not the step that it names.
        for step, outcome in history.steps.values():
            entry = outcome.decode() if step == StepName.COMPENSATE else None
            if isinstance(entry, dict) and not definitions.find_step(
                entry["step"], entry["origin"]
            ):
                return Finding(name, f"needs the missing step {entry['step']} to compensate")
    except BadSignature as error:
        return Finding(name, f"cannot be called: {error}")
    except SerializationError as error:
        return Finding(name, f"cannot be read: {error}")
    match replay(id, name, inputs, format, history):
        case Blocked(cause) | Released(cause) if cause is not None:
            return Finding(name, str(cause))
        case Failed(step=None, error_type=error_type):
            return Finding(name, f"would fail with {error_type}", fails=False)
    return None


def _find_unreadable(
    rows: WorkflowQuerySet, options: Namespace
) -> Iterator[tuple[Finding, int, str]]:
    """Tries to decode what a replay does not read: unread messages, contexts and schedules."""
    found: set[tuple[Finding, str]] = set()

    def read(name: str | None, id: str, what: str, load: Callable[..., Any], *stored: Any) -> None:
        try:
            load(*stored)
        except CodeChanged as error:
            found.add((Finding(str(name), f"cannot read {what}: {error}"), id))
        except SerializationError:
            pass  # The stored value is damaged, which has nothing to do with this code.

    ours = _claimable_by_this_code(rows)
    unread = Notification.objects.filter(consumed=False, destination_uuid__in=ours.values("pk"))
    columns = "workflow__name", "destination_uuid", "message", "serialization"
    for name, id, text, format in unread.values_list(*columns).iterator(_BATCH):
        read(name, id, "a waiting message", serialization.load, text, format)
    for name, id, text in ours.exclude(context=None).values_list("name", "pk", "context"):
        read(name, id, "its context", context.decode, text)
    if not filters.has_filters(options):
        for row in Schedule.objects.of_this_app().filter(
            workflow_name__in=list(definitions.workflows)
        ):
            stored = row.inputs, row.serialization
            read(
                row.workflow_name, row.name, "its schedule's arguments", ticks.arguments_of, *stored
            )
    return ((finding, 1, id) for finding, id in found)


def _find_unserved(rows: WorkflowQuerySet) -> Iterator[tuple[Finding, int, str]]:
    """Finds workflows that no worker could claim once this code is deployed."""
    claiming = workers.claiming_workers(clock.now())
    known_queues = {INTERNAL_QUEUE, *(queue.name for queue in run_time.list())}
    groups = rows.values_list(*Requirements._fields).annotate(Count("pk"), Min("pk"))
    for *columns, count, example in groups:
        needs = Requirements(*columns)
        if text := _why_unserved(needs, claiming, known_queues):
            yield Finding(str(needs.name), text), count, example


def _why_unserved(
    needs: Requirements, claiming: list[Worker], known_queues: set[str]
) -> str | None:
    settings = config()
    no_queue = f"waits on the queue {needs.queue_name!r}, which nothing serves"
    if not workers.compatible(needs.application_version, settings.app_version):
        # This code will not run it, so a worker of its own version must.
        candidates = [
            w
            for w in claiming
            if workers.compatible(w.application_version, needs.application_version)
        ]
        problem = f"is bound to the version {needs.application_version!r}, which no worker runs"
    elif needs.name not in definitions.workflows:
        # This application's own workers do not count, since this code is about to replace them.
        candidates = [w for w in claiming if w.application_name != settings.app_name]
        problem = "has a name that this code does not define. After a rename, keep it in aliases="
    elif ours := workers.of_this_app(claiming):
        # The new workers will know its name, and presumably serve the same queues as today's.
        served = any(workers.serves_queue(w.queues, needs.queue_name) for w in ours)
        return None if served else no_queue
    else:
        return None if needs.queue_name in known_queues else no_queue
    if workers.first_unmet(needs, candidates) is None:
        return None
    knows_name = any(needs.name in worker.workflow_names for worker in candidates)
    return no_queue if knows_name else problem
