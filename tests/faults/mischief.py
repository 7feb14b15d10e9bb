"""The faults. Each returns whether it struck, and leaves its healing for later so they overlap."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil
from django.conf import settings

from . import aims, unruly
from .audit import query
from .incidents import Incidents

_SECONDS_TO_AIM = 3
#: Faults of one group do not overlap each other.
_GROUPS = [
    {
        "read_only",
        "fill_disk",
        "fail_over",
        "crash_postgres",
        "crash_backend",
        "restart_behind_pgbouncer",
    },
    {"rolling_deploy", "bad_deploy"},
]


class Mischief:
    def __init__(self, options, servers, fleet, actors, worker_proxy, client_proxy):
        self.struck = Counter()
        self._kinds, self._random = options.round, random.Random(f"{options.seed} faults")
        self._servers, self._fleet = servers, fleet
        self.incidents = Incidents(self._random, servers, fleet, *actors)
        self._under_way = {}
        self._worker_proxy, self._client_proxy = worker_proxy, client_proxy
        self._round, self._healing, self._losses = [], [], []
        self._struck_at = time.monotonic()
        #: The moments at which a fault other than an unruly step was at work, in Unix seconds.
        self.disturbed_at = []
        self._answers_seen_lost = 0

    @property
    def answers_lost(self):
        return sum(loss.happened for loss in self._losses)

    @property
    def healed(self):
        return not (self._healing or self._under_way)

    def strike(self):
        self._round = self._round or self._random.sample(self._kinds, len(self._kinds))
        busy = {kind for group in _GROUPS if group & self._under_way.keys() for kind in group}
        busy |= self._under_way.keys()
        if (kind := next((kind for kind in self._round if kind not in busy), None)) is None:
            return
        if kind in unruly.BY_FAULT:
            self._under_way[kind] = self.incidents.misbehave(kind)
        elif hasattr(self.incidents, kind):
            self._under_way[kind] = getattr(self.incidents, kind)()
        elif not getattr(self, kind)():
            return
        if kind not in unruly.BY_FAULT:
            self.disturbed_at.append(time.time())
        self._round.remove(kind)
        self.struck[kind] += 1
        self._struck_at = time.monotonic()

    def heal(self):
        seen, self._answers_seen_lost = self._answers_seen_lost, self.answers_lost
        is_under_way = self._healing or self._under_way.keys() - unruly.BY_FAULT.keys()
        if is_under_way or seen < self._answers_seen_lost:
            self.disturbed_at.append(time.time())
        for kind, incident in list(self._under_way.items()):
            if next(incident, "over") == "over":
                del self._under_way[kind]
        for entry in [entry for entry in self._healing if entry[0] <= time.monotonic()]:
            self._healing.remove(entry)
            entry[1]()

    def _after_the_lease(self, cure):
        seconds = settings.DBOS["LEASE_SECONDS"] + self._random.uniform(0.3, 1.5)
        self._healing.append((time.monotonic() + seconds, cure))

    def _victim(self, members):
        """One that is running something, unless none has been for a while. A long step is best."""
        running = """
            SELECT pid, bool_or(name ~ '(slow|marathon)$') FROM dbos_workers w
            JOIN dbos_workflow_status ON executor_id = w.id AND status = 'PENDING' GROUP BY pid
        """
        is_slow = dict(query(running))
        available = [member for member in members if member.available]
        if time.monotonic() < self._struck_at + _SECONDS_TO_AIM:
            available = [member for member in available if member.process.pid in is_slow]
        available = [member for member in available if is_slow.get(member.process.pid)] or available
        return self._random.choice(available) if available else None

    def _end(self, number):
        if member := self._victim(self._fleet.deployed()):
            member.end(number)
        return member

    def kill(self):
        return self._end(signal.SIGKILL)

    def terminate(self):
        return self._end(signal.SIGTERM)

    def kill_executor(self):
        if executor := self._executor_of(self._victim(self._fleet.deployed())):
            with suppress(psutil.NoSuchProcess):
                executor.kill()
        return executor

    def _executor_of(self, member):
        executors = member.executors() if member else []
        return self._random.choice(executors) if executors else None

    def _freeze(self, member, process=None):
        member.freeze(process)
        self._after_the_lease(member.thaw)

    def freeze(self):
        """Stops every process of a worker, as pausing its machine would."""
        if member := self._victim(self._fleet.members):
            self._freeze(member)
        return member

    def freeze_supervisor(self):
        """The worker loses its lease while its executors run on."""
        if member := self._victim(self._fleet.members):
            self._freeze(member, member.process)
        return member

    def freeze_executor(self):
        """The worker keeps its lease while one of its executors stands still."""
        member = self._victim(self._fleet.deployed())
        if executor := self._executor_of(member):
            self._freeze(member, executor)
        return executor

    def drop_connections(self):
        pids = self._backends()
        chosen = self._random.sample(pids, round(len(pids) * self._random.choice([0.3, 1])))
        return query("SELECT pg_terminate_backend(pid) FROM unnest(%s::int[]) pid", [chosen])

    def lose_answers(self):
        for proxy, commits in [
            (self._worker_proxy, aims.WORKERS_COMMITS),
            (self._client_proxy, aims.CLIENTS_COMMITS),
        ]:
            self._losses += [
                proxy.lose_answer(request, after=after, delivered=self._random.random() < 0.8)
                for request, after in commits
            ]
        return True

    def cut_off(self):
        """One worker cannot reach the database, and the others can."""
        proxy = self._worker_proxy
        if proxy.down:
            return False
        proxy.down = True
        proxy.drop_connections()
        self._after_the_lease(lambda: setattr(proxy, "down", False))
        return True

    def crash_postgres(self):
        self._servers.primary.stop("immediate")
        self._servers.primary.start()
        return True

    def restart_behind_pgbouncer(self):
        """PgBouncer stays up, so its worker's connections are accepted and then fail."""
        pooled = [member for member in self._fleet.members if member.host.endswith("pgbouncer")]
        if member := self._victim(pooled):
            self._servers.primary.stop("fast")
            self._servers.primary.start()
        return member

    def crash_backend(self):
        """The server then recovers by itself, and keeps its start time."""
        os.kill(query("SELECT pg_backend_pid()")[0][0], signal.SIGKILL)
        return True

    def _backends(self):
        others = """
            SELECT pid FROM pg_stat_activity
            WHERE backend_type = 'client backend' AND pid <> pg_backend_pid() ORDER BY pid
        """
        return [pid for (pid,) in query(others)]
