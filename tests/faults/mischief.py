"""The faults. Each returns whether it struck, and leaves its healing for later so they overlap."""

import os
import random
import signal
import time
from collections import Counter

from django.conf import settings

from .audit import query

#: Requests whose answers are worth losing: each commits something that must not happen twice.
_WORKERS_COMMITS = [
    (b"COMMIT", b"dbos_seal"),
    (b"COMMIT", b"faults_entry"),
    (b"COMMIT", b"dbos_send"),
    (b"COMMIT", b"dbos_start_"),
    (b"COMMIT", b"dbos_claim"),
    (b"COMMIT", b"dbos_take_wakeups"),
    (b"dbos_claim", b""),
    (b"dbos_start_child", b""),
    (b"dbos_write_steps", b""),
    (b"dbos_write_endings", b""),
    (b"dbos_write_parks", b""),
    (b"dbos_write_restarts", b""),
]
# A client's connection names its statements as a worker's does, once it has made enough calls.
_CLIENTS_COMMITS = [
    (b"COMMIT", b"dbos"),
    *((b"dbos" + mark + name, b"") for mark in (b":", b"_") for name in (b"start_", b"send")),
]
_SECONDS_TO_AIM = 3


class Mischief:
    #: Each round of faults is a shuffle of these.
    ROUND = (
        *("kill", "freeze", "terminate", "drop_connections", "lose_answers") * 2,
        "cut_off",
        "crash_postgres",
        "crash_backend",
    )

    def __init__(self, seed, cluster, members, worker_proxy, client_proxy):
        self.struck = Counter()
        self._random = random.Random(f"{seed} faults")
        self._cluster, self._members = cluster, members
        self._worker_proxy, self._client_proxy = worker_proxy, client_proxy
        self._round, self._healing, self._losses = [], [], []
        self._struck_at = time.monotonic()

    @property
    def answers_lost(self):
        return sum(loss.happened for loss in self._losses)

    @property
    def healed(self):
        return not self._healing

    def strike(self):
        self._round = self._round or self._random.sample(self.ROUND, len(self.ROUND))
        if getattr(self, self._round[-1])():
            self.struck[self._round.pop()] += 1
            self._struck_at = time.monotonic()

    def heal(self):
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
        # The first member lives through the whole run, so that a leak would show.
        if member := self._victim(self._members[1:]):
            member.end(number)
        return member

    def kill(self):
        return self._end(signal.SIGKILL)

    def terminate(self):
        return self._end(signal.SIGTERM)

    def freeze(self):
        if member := self._victim(self._members):
            member.freeze()
            self._after_the_lease(member.thaw)
        return member

    def drop_connections(self):
        pids = self._backends()
        chosen = self._random.sample(pids, round(len(pids) * self._random.choice([0.3, 1])))
        return query("SELECT pg_terminate_backend(pid) FROM unnest(%s::int[]) pid", [chosen])

    def lose_answers(self):
        for proxy, commits in [
            (self._worker_proxy, _WORKERS_COMMITS),
            (self._client_proxy, _CLIENTS_COMMITS),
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
        self._cluster.stop("immediate")
        self._cluster.start()
        return True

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
