"""Defines the ``list``, ``show`` and ``export`` subcommands, which only read."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from ... import arguments, errors
from ...features.handles import Handle
from ...formatting import duration, optional_local_time
from ...inspection import export, rows
from ...inspection.stuck import is_blocked, is_retryable
from ...models import OperationOutput, StepAttempt, WorkflowStatus
from ...serialization import preview
from . import filters, parse
from .base import Output, Progress, Subcommand
from .terminal import block, format_time, one_line, stored_error, stored_json, table

_SHOWN_CHARACTERS = 2000
_SHOWN_TRACEBACKS = 5


def _workflow_json(row: WorkflowStatus) -> dict[str, Any]:
    return {
        "id": row.workflow_uuid,
        "name": row.name,
        "status": row.status,
        "reason": row.reason,
        "queue": row.queue_name,
        "partition": row.queue_partition_key,
        "priority": row.priority,
        "version": row.application_version,
        "parent": row.parent_workflow_id,
        "forked_from": row.forked_from,
        "undo": row.undo_id,
        "attributes": row.attributes,
        "subjects": row.subjects,
        "created_at": optional_local_time(row.created_at),
        "completed_at": optional_local_time(row.completed_at),
        "deadline": optional_local_time(row.workflow_deadline_epoch_ms),
        "redacted_at": optional_local_time(row.redacted_at),
    }


def _status(row: WorkflowStatus) -> str:
    return f"{row.status}{' (blocked)' * is_blocked(row)}"


class List(Subcommand):
    """Lists workflows, newest first."""

    name = "list"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--limit", type=int, default=50, help="Default: %(default)s.")
        parser.add_argument("--offset", type=int, default=0)
        parser.add_argument("--oldest-first", action="store_true")
        filters.add_filters(parser)

    def run(self, options: Namespace, progress: Progress) -> Output:
        page = arguments.page(arguments.integer(options.limit, "--limit", 1), options.offset)
        ordered = filters.selected(options).order_by("created_at", "position")
        ordered = ordered if options.oldest_first else ordered.reverse()
        rows = list(ordered[page.start : page.stop + 1])
        if len(rows) > options.limit:
            rows.pop()
            progress(f"There are more: continue with --offset {page.stop}.")
        cells = [
            (
                row.workflow_uuid,
                row.name,
                _status(row),
                row.queue_name,
                format_time(optional_local_time(row.created_at)),
                row.completed_at and duration(row.completed_at - row.created_at),
            )
            for row in rows
        ]
        heading = ("ID", "NAME", "STATUS", "QUEUE", "CREATED", "TOOK")
        lines = table([heading, *cells]) if rows else ["No workflow matches."]
        return Output([_workflow_json(row) for row in rows], lines)


class Show(Subcommand):
    """Shows one workflow: why it waits, its input, its steps and its tracebacks."""

    name = "show"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("target", metavar="ID", help="An id, or a unique prefix of one.")
        parser.add_argument(
            "--steps", type=int, default=100, help="How many of the last steps. Default: 100."
        )

    def run(self, options: Namespace, progress: Progress) -> Output:
        limit = arguments.integer(options.steps, "--steps")
        (id,) = parse.ids([options.target], prefix=True)
        if (row := WorkflowStatus.objects.filter(pk=id).first()) is None:
            raise errors.not_found(id)
        recorded = OperationOutput.objects.filter(workflow_uuid=id)
        steps = list(recorded.reverse()[:limit])[::-1]
        retrying = (
            StepAttempt.objects.filter(workflow_uuid=id, error__isnull=False)
            .exclude(function_id__in=recorded.values("function_id"))
            .order_by("function_id", "-attempt")
            .distinct("function_id")
        )
        inputs = rows.stored_inputs([id]).get(id)
        outcome = rows.stored_result(row)
        format = outcome.format
        data: dict[str, Any] = _workflow_json(row) | {
            "why": Handle(id).why(),
            "input": stored_json(inputs, row.serialization),
            "output": stored_json(outcome.output, format),
            "error": stored_error(outcome.error, format),
            "step_count": recorded.count(),
            "steps": [_step_json(step) for step in steps],
            "retrying": [_attempt_json(attempt) for attempt in retrying],
        }
        lines = _fact_lines(data | {"status": _status(row)})
        for title, text, its_format in (
            ("Input", inputs, row.serialization),
            ("Result", outcome.output, format),
        ):
            if text is not None:
                lines += ["", title, *block(preview(text, its_format, _SHOWN_CHARACTERS))]
        lines += [*_step_lines(steps, data["step_count"]), *_traceback_lines(data)]
        if is_retryable(row) and not is_blocked(row):
            lines += ["", "Once the cause is fixed, `workflows retry` continues it."]
        return Output(data, lines)


def _step_json(step: OperationOutput) -> dict[str, Any]:
    return {
        "id": step.function_id,
        "name": step.function_name,
        "output": stored_json(step.output, step.serialization),
        "error": stored_error(step.error, step.serialization),
        "workflow": step.child_workflow_id,
        "superseded": bool(step.superseded),
        "started_at": optional_local_time(step.started_at_epoch_ms),
        "completed_at": optional_local_time(step.completed_at_epoch_ms),
    }


def _attempt_json(attempt: StepAttempt) -> dict[str, Any]:
    return {
        "id": attempt.function_id,
        "name": attempt.function_name,
        "attempt": attempt.attempt,
        "error": stored_error(attempt.error, attempt.serialization),
        "next_attempt_at": optional_local_time(attempt.due_at_epoch_ms),
    }


def _fact_lines(data: dict[str, Any]) -> list[str]:
    keys = ("id", "name", "status", "why", "queue", "partition", "priority", "version", "parent")
    facts = {key: data[key] for key in (*keys, "forked_from", "undo")} | {
        "about": ", ".join(data["subjects"] or ()),
        "attributes": data["attributes"] and json.dumps(data["attributes"], ensure_ascii=False),
        "created": format_time(data["created_at"]),
        "deadline": format_time(data["deadline"]),
        "ended": format_time(data["completed_at"]),
        "redacted": format_time(data["redacted_at"]),
    }
    return table((key.replace("_", " ").capitalize(), fact) for key, fact in facts.items() if fact)


def _step_lines(steps: list[OperationOutput], count: int) -> list[str]:
    rows: list[tuple[object, ...]] = [("#", "STEP", "STARTED", "TOOK", "OUTCOME")]
    for step in steps:
        started, ended = step.started_at_epoch_ms, step.completed_at_epoch_ms
        if error := stored_error(step.error, step.serialization):
            outcome = f"raised {error['name']}: {error['message'][:60]}"
        else:
            outcome = one_line(step.output, step.serialization)
        if step.child_workflow_id is not None:
            outcome = f"[{step.child_workflow_id}] {outcome}"
        if step.superseded:
            outcome = f"(superseded) {outcome}"
        took = duration(ended - started) if started and ended else ""
        when = format_time(optional_local_time(started))
        rows.append((step.function_id, step.function_name, when, took, outcome))
    title = "Steps" if len(steps) == count else f"The last {len(steps):,} of {count:,} steps"
    return ["", title, *table(rows, "  ")] if steps else []


def _traceback_lines(data: dict[str, Any]) -> list[str]:
    final = data["error"]
    failures = [
        (f"Step {step['id']}, {step['name']}, raised", step["error"])
        for step in data["steps"]
        # Skip the step that ended the workflow: the workflow's traceback includes it.
        if step["error"]
        and not step["superseded"]
        and not (final and step["error"]["traceback"] in final["traceback"])
    ][-_SHOWN_TRACEBACKS:]
    failures += [
        (f"Attempt {a['attempt']} of step {a['id']}, {a['name']}, raised", a["error"])
        for a in data["retrying"][-_SHOWN_TRACEBACKS:]
    ]
    lines = []
    for title, error in [*failures, *([("The workflow raised", final)] if final else [])]:
        lines += ["", title, *block(error["traceback"] or f"{error['name']}: {error['message']}")]
    return lines


class Export(Subcommand):
    """Prints a workflow's history, for testing.assert_replays()."""

    name = "export"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("target", metavar="ID", help="An id, or a unique prefix of one.")

    def run(self, options: Namespace, progress: Progress) -> Output:
        document = export.export(parse.ids([options.target], prefix=True)[0])
        return Output(document, json.dumps(document, indent=2).split("\n"))
