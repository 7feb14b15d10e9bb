"""How much a conversation stores, and how long its replay takes, as it grows."""

import time
from typing import Any

from django.db import connection

import dbos_django as dbos
from dbos_django.models import WorkflowStatus

HEADER = "| Turns | Text | Stored | Replay | Whole conversation |\n" + "|---" * 5 + "|"
_PROMPT = "A question. " * 20
_TEXT_A_TURN = len(_PROMPT) + len("An answer. " * 70)
_STORED = """
    SELECT (SELECT sum(octet_length(output)) FROM dbos_operation_outputs)
        + (SELECT sum(octet_length(inputs)) FROM dbos_workflow_input)
        + (SELECT coalesce(sum(octet_length(output)), 0) FROM dbos_workflow_output)
        + (SELECT coalesce(sum(octet_length(value)), 0) FROM dbos_streams)
        + (SELECT sum(octet_length(message)) FROM dbos_notifications)
"""


def measure(chat: Any, turns: int) -> str:
    """Returns a row of the table. A replay is a fork that keeps every checkpoint."""
    WorkflowStatus.objects.all().delete()
    began = time.monotonic()
    handle = chat.start()
    dbos.send_many([(handle.id, text) for text in [*[_PROMPT] * turns, None]])
    handle.result()
    whole = time.monotonic() - began
    with connection.cursor() as cursor:
        cursor.execute(_STORED)
        (stored,) = cursor.fetchone()
    replays = []
    for _ in range(3):
        fork = dbos.fork(handle.id, len(handle.steps()) + 1)
        began = time.monotonic()
        fork.result()
        replays.append(time.monotonic() - began)
    return (
        f"| {turns} | {turns * _TEXT_A_TURN / 1000:,.0f} kB | {stored / 1000:,.0f} kB "
        f"| {min(replays) * 1000:,.0f} ms | {whole:.1f} s |"
    )
