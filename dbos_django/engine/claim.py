"""A claim: a worker's right to run one workflow."""

from dataclasses import dataclass
from typing import NamedTuple


class Claimant(NamedTuple):
    """A worker, as far as that decides what it may claim."""

    id: str
    #: The digest of its code.
    code: str


@dataclass(slots=True, eq=False)
class Claim:
    """A workflow that a worker now owns."""

    id: str
    name: str
    inputs: str | None
    format: str | None
    run_key: str
    owner: str = ""
    queue: str = ""
    partition: str | None = None
    now: int = 0
    deadline: int | None = None
    #: No claim has run it before, or none since it last ended.
    fresh: bool = False
    #: How many claims it has had, this one included, since it began or continued as new.
    number: int = 1
    is_fork: bool = False
    crashes: int = 0
    on_trial: bool = False
    context: str | None = None
    subjects: str | None = None
    created_at: int = 0
    priority: int = 0
    attributes: str | None = None
    has_parent: bool = False
    #: How many executions in a row database trouble has ended.
    outages: int = 0

    @property
    def has_history(self) -> bool:
        return self.number > 1 or self.is_fork
