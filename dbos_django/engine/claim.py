"""Describes a claim, which is a worker's exclusive right to run one workflow."""

from dataclasses import dataclass
from typing import NamedTuple

#: A claim brings a workflow's arguments, and its history, only up to this size each.
SMALL_BYTES = 64 * 1024


class Claimant(NamedTuple):
    """The facts about a worker that decide which workflows it may claim."""

    id: str
    #: The digest of the worker's code. See ``code_digest``.
    code: str
    #: The tag of the process that claims. Each owner token starts with it.
    process: str = ""
    #: True to claim only workflows that have crashed, False for only those that have not.
    crashed: bool | None = None


@dataclass(slots=True, eq=False)
class Claim:
    """A workflow that a worker has claimed, with the columns of its row that a run needs."""

    id: str
    name: str
    #: The serialized arguments, and the name of their format.
    inputs: str | None
    format: str | None
    #: The prefix of its steps' idempotency keys.
    run_key: str
    #: The token that the ownership check compares.
    owner: str = ""
    queue: str = ""
    partition: str | None = None
    #: The time of the claim and the workflow's deadline, on the database's clock.
    now: int = 0
    deadline: int | None = None
    #: True if this is its first claim, or its first since it last ended.
    fresh: bool = False
    #: How many claims it has had, including this one, since it began or continued as new.
    number: int = 1
    is_fork: bool = False
    #: How many times in a row a worker has died while running it.
    crashes: int = 0
    #: True if the last crash happened while it was running apart from other crashed workflows.
    on_trial: bool = False
    context: str | None = None
    subjects: str | None = None
    created_at: int = 0
    priority: int = 0
    attributes: str | None = None
    has_parent: bool = False
    #: How many runs in a row an outage has ended.
    outages: int = 0
    #: The size of ``inputs``, if they were too large to come with the claim. See ``large_reads``.
    left_out_bytes: int = 0
    #: For a queued step, its own id. For an item of a map, the map's.
    call_id: str | None = None

    @property
    def has_history(self) -> bool:
        return self.number > 1 or self.is_fork
