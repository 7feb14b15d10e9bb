"""Finds the workers that are alive, and decides whether one of them can run a workflow."""

from collections.abc import Callable
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from ..conf import config
from ..status import DEFAULT_QUEUE, SERVED_WITH_DEFAULT

if TYPE_CHECKING:
    from ..models import Worker


class Requirements(NamedTuple):
    """The columns of a workflow that decide which workers may claim it."""

    name: str | None
    queue_name: str | None
    application_name: str | None
    application_version: str | None


class Unmet(Enum):
    """This names the requirement that keeps every worker from claiming a workflow."""

    ANY_WORKER = auto()
    QUEUE = auto()
    NAME = auto()
    APPLICATION = auto()
    VERSION = auto()


def first_unmet(needs: Requirements, workers: list["Worker"]) -> Unmet | None:
    """Returns None if one of the workers meets all the requirements, or else what is missing.

    This mirrors the conditions of the statement that claims workflows, in ``features.queues``.
    """
    tests: dict[Unmet, Callable[[Worker], bool]] = {
        Unmet.ANY_WORKER: lambda w: True,
        Unmet.QUEUE: lambda w: serves_queue(w.queues, needs.queue_name),
        Unmet.NAME: lambda w: needs.name in w.workflow_names,
        Unmet.APPLICATION: lambda w: compatible(w.application_name, needs.application_name),
        Unmet.VERSION: lambda w: compatible(w.application_version, needs.application_version),
    }
    for requirement, test in tests.items():
        if not (workers := list(filter(test, workers))):
            return requirement
    return None


def compatible(one: str | None, other: str | None) -> bool:
    """Compares two application names, or two versions. None is compatible with anything."""
    return one is None or other is None or one == other


def serves_queue(served: list[str] | None, queue: str | None) -> bool:
    """``served`` is a worker's ``--queues`` option, where None means all queues."""
    if served is None or queue in served:
        return True
    return queue in SERVED_WITH_DEFAULT and DEFAULT_QUEUE in served


def _all() -> list["Worker"]:
    from ..models import Worker  # Late, because this module loads before Django's app registry.

    return list(Worker.objects.order_by("id"))


def live_workers(now: int) -> list["Worker"]:
    """Returns the workers, of any application, whose leases have not expired."""
    return [worker for worker in _all() if worker.heartbeat_at + worker.lease_ms > now]


def claiming_workers(now: int) -> list["Worker"]:
    """Returns the live workers that are not shutting down, and so still claim workflows."""
    return [worker for worker in live_workers(now) if not worker.stopping]


def of_this_app(workers: list["Worker"]) -> list["Worker"]:
    """Leaves out the workers that have another ``DBOS["APP_NAME"]``."""
    return [w for w in workers if compatible(w.application_name, config().app_name)]


def served_names() -> set[str]:
    """Returns the name of every workflow that some worker's code defines."""
    return {name for worker in _all() for name in worker.workflow_names}
