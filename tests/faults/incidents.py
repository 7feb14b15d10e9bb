"""The faults that take a while: trouble with the database, deploys, and unruly steps.

Each is a generator. The trial advances it on every tick, so that other faults can overlap it.
"""

import time
from collections import Counter
from contextlib import contextmanager
from itertools import cycle

from django.apps import apps

from . import releases, unruly, workflows
from .audit import ask

#: How long an incident waits for the work that it aims at, before it goes ahead without.
_SECONDS_TO_AIM = 15


def wait(seconds, until=lambda: False):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not until():
        yield


def wait_until(condition):
    while not condition():
        yield


def _tables(app):
    return [model._meta.db_table for model in apps.get_app_config(app).get_models()]


@contextmanager
def _closed(gate):
    workflows.gate_file(gate).touch()
    yield
    workflows.gate_file(gate).unlink()


class Incidents:
    def __init__(self, random, servers, fleet, client, operator):
        self._random, self._servers, self._fleet = random, servers, fleet
        self._client, self._operator = client, operator
        # The harder order comes first: an old worker blocks what the last new one has touched.
        self._new_worker_first = cycle([True, False])
        #: What the failovers lost.
        self.lost = Counter()

    def misbehave(self, fault):
        self._client.ask_for(*unruly.BY_FAULT[fault])
        yield from wait_until(lambda: not self._client.has_requests)

    def read_only(self):
        ask("ALTER SYSTEM SET default_transaction_read_only = on")
        ask("SELECT pg_reload_conf()")
        yield from wait(self._random.uniform(1, 2.5))
        ask("ALTER SYSTEM RESET default_transaction_read_only")
        ask("SELECT pg_reload_conf()")

    def fill_disk(self):
        """A full disk refuses only the writes that need a new page, so tables fail in turns."""
        users, engines = _tables("faults"), _tables("dbos_django")
        some = ["dbos_operation_outputs", *self._random.sample(engines, 3)]
        for tables in (users, some, users + engines):
            ask("UPDATE full_disk SET tables = %s", [tables])
            yield from wait(0.8)
        ask("UPDATE full_disk SET tables = '{}'")

    def fail_over(self):
        """Promotes a standby that has some payouts' claims, and lacks their debits.

        It also lacks the letters for some mailboxes, and whatever was started while it lagged.
        """
        client, operator, servers = self._client, self._operator, self._servers
        ask("SELECT")  # The server may still be recovering from the last fault.
        servers.add_standby()
        # The audit excuses what the operator did, so none of that may be lost.
        yield from operator.rest()
        with _closed("credit"):
            with _closed("debit"):
                client.withholding = True
                client.ask_for(workflows.MAILBOX, workflows.PAYOUT)
                yield from wait(_SECONDS_TO_AIM, until=self._payouts_before_debit)
                claimed, began = self._payouts_before_debit(), time.time()
                client.doubt_from_now()
                servers.hold_standby_back()
                client.withholding = False
            yield from wait(_SECONDS_TO_AIM, until=lambda: self._debited(claimed))
            yield from wait(self._random.uniform(0.2, 1))
            yield from client.rest()
            debited = self._debited(claimed)
            servers.switch_to_standby()
            ended = time.time()
            yield from wait(0.2)
            servers.primary.promote()
            self.lost["debits lost"] += len(debited - self._debited(claimed))
        ask(
            "INSERT INTO lags VALUES (tstzrange(to_timestamp(%s), to_timestamp(%s)))",
            [began, ended],
        )
        self.lost.update(client.reconcile())
        client.carry_on()
        operator.carry_on()

    def _payouts_before_debit(self):
        running = """
            SELECT workflow_uuid FROM dbos_workflow_status w
            WHERE status = 'PENDING' AND name = %s AND NOT EXISTS (
                SELECT FROM dbos_operation_outputs WHERE workflow_uuid = w.workflow_uuid
            )
        """
        return [id for (id,) in ask(running, [workflows.payout.name])]

    def _debited(self, ids):
        debits = """
            SELECT workflow_uuid FROM dbos_operation_outputs
            WHERE workflow_uuid = ANY(%s) AND function_name = 'book'
        """
        return set(ask(debits, [ids]))

    def rolling_deploy(self):
        yield from self._roll_out(self._fleet.release.next(), next(self._new_worker_first))

    def bad_deploy(self):
        """Every worker gets a typo at once. Then it is rolled back, or mended in a new release."""
        fleet, good = self._fleet, self._fleet.release
        fleet.release = good._replace(typo=True)
        old = fleet.deployed()
        new = [fleet.add_successor(member) for member in old]
        for member in old:
            yield from self._retire(member)
        yield from wait_until(lambda: any(member.available for member in new))
        self._client.ask_for(*releases.MISSPELT)
        yield from wait(_SECONDS_TO_AIM, until=self._typos_have_blocked)
        cure = self._random.choice([good, good.next()])
        yield from self._roll_out(cure, new_worker_first=self._random.random() < 0.5)

    def _typos_have_blocked(self):
        blocked = "SELECT name FROM dbos_workflow_status WHERE status = 'SUSPENDED' AND reason = %s"
        names = {name for (name,) in ask(blocked, ["blocked"])}
        return names >= {releases.checkout.name, releases.packer.name}

    def _roll_out(self, release, new_worker_first):
        """Replaces one worker at a time. The new one starts before or after the old one stops."""
        self._fleet.release = release
        for old in self._fleet.deployed():
            if not new_worker_first:
                yield from self._retire(old)
            new = self._fleet.add_successor(old)
            yield from wait_until(lambda new=new: new.available)
            # Both releases then work on the same histories for a moment.
            self._client.ask_for(*releases.CHANGED)
            yield from wait(1)
            if new_worker_first:
                yield from self._retire(old)

    def _retire(self, member):
        yield from wait_until(lambda: member.available)
        member.retire()
        yield from wait_until(lambda: member.gone)
