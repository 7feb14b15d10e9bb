"""Who takes part. Each is imported only by its own trials, in their own processes."""

import os
from typing import NamedTuple

#: Environment variables: the trial's database as libpq spells it, and a prefix for our worker.
DATABASE, WRAPPER = "BENCHMARK_DATABASE", "BENCHMARK_WRAPPER"
#: Two more, which choose the site's ``TASKS`` backend and its ``RETENTION`` in seconds.
TASK_BACKEND, RETENTION = "BENCHMARK_TASK_BACKEND", "BENCHMARK_RETENTION"
#: These two are set if the site serves a peer, and if it has the example shop.
PEER, SHOP = "BENCHMARK_PEER", "BENCHMARK_SHOP"

CORES = os.cpu_count() or 1


class Tuning(NamedTuple):
    """How a peer is set up for one kind of work."""

    #: How many pieces of work each process takes on at once.
    concurrency: int
    processes: int


class Entrant(NamedTuple):
    label: str
    path: str
    is_ours: bool = False
    #: None leaves every setting at its default.
    tuning: Tuning | None = None

    def tuned(self, concurrency: int, processes: int = CORES) -> "Entrant":
        return self._replace(tuning=Tuning(concurrency, processes))


OURS = Entrant("dbos_django", f"{__name__}.ours:Ours", is_ours=True)
DEFAULT_DBOS = Entrant("DBOS", f"{__name__}.stock:Stock")
DBOS = DEFAULT_DBOS.tuned(32, processes=1)
OUR_SHOP = Entrant("dbos_django", f"{__name__}.shops:OurShop", is_ours=True)
DBOS_SHOP = Entrant("DBOS", f"{__name__}.shops:StockShop")
OUR_TASKS = Entrant("dbos_django", f"{__name__}.task_backends:OurTasks", is_ours=True)
TASKS_DB = Entrant("django-tasks-db", f"{__name__}.task_backends:TasksDb")
CELERY = Entrant("Celery", f"{__name__}.celery_on_redis:Celery")
PGQUEUER = Entrant("PgQueuer", f"{__name__}.pgqueuing:PgQueuer")
PROCRASTINATE = Entrant("Procrastinate", f"{__name__}.procrastinating:Procrastinate")
