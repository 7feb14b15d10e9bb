"""One run: load and faults in step with each other, then calm, and then the audit."""

import time
from contextlib import ExitStack, closing

from django.core.management import call_command
from django.db import Error, connections

import dbos_django as dbos
from tests.support.proxy import Proxy

from . import audit, fleet, unruly, witness
from .calls import METERS
from .client import Client, Operator, insist
from .mischief import Mischief
from .models import Account, Meter
from .servers import pgbouncer
from .workflows import ACCOUNTS

#: Workers need about this long to feel one fault before the next comes.
SECONDS_PER_FAULT = 1
#: With nothing moving for this long, what is left is stuck.
PATIENCE = 60


class Trial:
    def __init__(self, options, servers):
        self.options, self._servers = options, servers
        self.client = Client(
            options.seed, options.workflows, max(options.faults, 1) * SECONDS_PER_FAULT
        )
        self.operator = Operator(options.seed, self.client)
        self.samples, self.violations, self.totals = [], [], {}
        self._looked_at = self._moved_at = time.monotonic()
        self._progress, self._patience = None, PATIENCE

    def run(self):
        call_command("migrate", run_syncdb=True, verbosity=0)
        audit.query(witness.TRIGGERS + witness.FULL_DISK)
        Account.objects.bulk_create(Account(number) for number in range(ACCOUNTS))
        Meter.objects.bulk_create(Meter(number + 1) for number in range(METERS))
        with ExitStack() as stack:
            self._assemble(stack)
            self._load()
            self._calm_down()
        self._servers.primary.start()
        connections["direct"].close()
        audit.prepare()
        self.totals = {**audit.totals(), "answers lost": self.mischief.answers_lost}
        self.totals |= self.mischief.incidents.lost
        # A run that was cut short would fail most of the audit, for no better reason than that.
        self.violations = self.violations or audit.violations(
            self.client.acknowledged, self.mischief.disturbed_at
        )
        self.violations += [line for member in self._members for line in member.alarms()]
        self.violations = self.violations or [*fleet.leaks(self.samples), *self._shortfalls()]

    def _assemble(self, stack):
        worker_proxy, client_proxy = stack.enter_context(Proxy()), stack.enter_context(Proxy())
        client_proxy.route()
        direct = last = str(self._servers.host)
        if "restart_behind_pgbouncer" in self.options.round:
            last = stack.enter_context(pgbouncer(self._servers))
        hosts = [worker_proxy.directory, direct, last]
        workers = fleet.Fleet(self._servers.directory, hosts, self.options.without)
        self._members = stack.enter_context(closing(workers)).members
        actors = (self.client, self.operator)
        self.mischief = Mischief(
            self.options, self._servers, workers, actors, worker_proxy, client_proxy
        )
        while not all(member.available for member in self._members) and self._tick():
            pass
        # However long the start took, it is neither a standstill nor a worker's growth.
        self._moved_at, self.samples = time.monotonic(), []
        for actor in actors:
            actor.start()
            stack.callback(setattr, actor, "stopping", True)

    def _load(self):
        """A fault comes each time the client has got a step further, so each meets running work."""
        faults, struck = self.options.faults, self.mischief.struck
        while self._tick():
            if (
                self.client.started >= self.client.total
                and struck.total() == faults
                and self.mischief.healed
                # The faults' own bursts may have used up the total. Only a pass needs every kind.
                and (self.client.has_started_every_kind or self.options.without)
            ):
                return
            due = min(self.client.started * (faults + 1) // self.client.total, faults)
            if struck.total() < due:
                try:
                    self.mischief.strike()
                except Error:
                    connections["direct"].close()

    def _calm_down(self):
        self.client.stopping = self.operator.stopping = True
        self._moved_at, self._patience = time.monotonic(), self.options.patience or PATIENCE
        if not self.violations:
            insist(dbos.schedules.pause, "beat")
        while self._tick():
            acting = self.client.is_alive() or self.operator.is_alive()
            if not acting and self._is_quiet() and not insist(self.operator.retry_shipments):
                return

    def _is_quiet(self):
        live = f"SELECT FROM dbos_workflow_status WHERE status IN {audit.LIVE}"
        try:
            return audit.query(f"SELECT NOT EXISTS ({live} UNION ALL SELECT FROM dbos_wakeups)")[0][
                0
            ]
        except Error:
            connections["direct"].close()
            return False

    def _tick(self):
        """Keeps the fleet going for a moment. False once there is no point in going on."""
        if self.violations:
            return False
        time.sleep(0.05)
        self.mischief.heal()
        for member in self._members:
            member.supervise()
            self.violations += member.complaints
        self.violations += filter(None, [self.client.failure, self.operator.failure])
        if not self.violations and time.monotonic() > self._looked_at + 0.5:
            self._looked_at = time.monotonic()
            self._look()
        return not self.violations

    def _look(self):
        self.samples.append(self._members[0].usage())
        try:
            self.violations += audit.sighted()
            # The schedule's ticks would go on succeeding beside workflows that are stuck.
            (progress,) = audit.query(
                """SELECT max(completed_at) FROM dbos_workflow_status
                WHERE completed_at IS NOT NULL AND status = 'SUCCESS' AND schedule_name IS NULL"""
            )
        except Error:
            connections["direct"].close()
            progress = self._progress
        if progress != self._progress:
            self._progress, self._moved_at = progress, time.monotonic()
        elif time.monotonic() > self._moved_at + self._patience:
            self.violations.append(
                f"workflows were left blocked or stuck for {self._patience:g} s{audit.stuck()}"
            )

    def _shortfalls(self):
        """A run in which little happened shows nothing."""
        options, struck = self.options, self.mischief.struck
        least = {
            "workflows": options.workflows * 0.95,
            "transactions": options.workflows // 10,
            **dict.fromkeys(("messages", "exclusive turns", "queued steps", "items", "answers"), 1),
            "retried failures": 1,
            "ticks": options.faults // 2,
            "recoveries": struck["kill"] // 2,
            "interrupted steps": (struck.total() - sum(struck[kind] for kind in unruly.BY_FAULT))
            // 4,
            "abandoned attempts": struck["hang"],
            "crashing steps": struck["crash"] + struck["stall"],
            "answers lost": struck["lose_answers"],
            "hand-backs": struck["read_only"] + struck["fill_disk"],
            "blocks": struck["bad_deploy"],
            "debits lost": (struck["fail_over"] + 1) // 2,
            **dict.fromkeys(Operator.ACTIONS, options.faults // 4),
        }
        for what, count in {**dict.fromkeys(least, 0), **self.totals, **self.operator.done}.items():
            if count < least.get(what, 0):
                yield f"too little happened: {what} is {count}, and {least[what]:g} are needed"
