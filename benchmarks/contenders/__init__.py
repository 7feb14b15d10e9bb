"""Who takes part. Each is imported only by its own trials, in their own processes."""

from typing import NamedTuple

#: Environment variables: the trial's database as libpq spells it, and a prefix for our worker.
DATABASE, WRAPPER = "BENCHMARK_DATABASE", "BENCHMARK_WRAPPER"
#: Two more, which choose the site's ``TASKS`` backend and its ``RETENTION`` in seconds.
TASK_BACKEND, RETENTION = "BENCHMARK_TASK_BACKEND", "BENCHMARK_RETENTION"


class Entrant(NamedTuple):
    label: str
    path: str
    is_ours: bool = False


OURS = Entrant("dbos_django", f"{__name__}.ours:Ours", is_ours=True)
DBOS = Entrant("DBOS", f"{__name__}.stock:Stock")
UNTUNED_DBOS = Entrant("DBOS", f"{__name__}.stock:Untuned")
OUR_TASKS = Entrant("dbos_django", f"{__name__}.task_backends:OurTasks", is_ours=True)
TASKS_DB = Entrant("django-tasks-db", f"{__name__}.task_backends:TasksDb")
CELERY = Entrant("Celery", f"{__name__}.prefork:Prefork")
PROCRASTINATE = Entrant("Procrastinate", f"{__name__}.procrastinating:Procrastinate")
