"""The project's side: a web process that starts workflows, and an operator who meddles."""

import random
import threading
import time
import traceback
from collections import Counter, deque
from contextlib import contextmanager, suppress
from itertools import chain

from django.db import Error, connection, transaction

import dbos_django as dbos
from dbos_django.models import Notification, WorkflowStatus

from . import calls, releases, unruly, workflows
from .models import Order, Touch
from .workflows import LETTERS

KINDS = [*workflows.KINDS, *calls.KINDS, *releases.CHANGED, *releases.MISSPELT]
#: The client waits while this many are queued, so that it measures the workers' progress.
_BACKLOG = 600
_UNSURE = (Error, dbos.OutcomeUnknown)
_KIND_NAMED = {kind.workflow.name: kind for kind in chain(KINDS, *unruly.BY_FAULT.values())}


@contextmanager
def may_fail():
    try:
        yield
    except _UNSURE:
        connection.close()
        time.sleep(0.05)


def insist(fn, *args, **kwargs):
    while True:
        with may_fail():
            return fn(*args, **kwargs)


class Actor(threading.Thread):
    def __init__(self, seed):
        super().__init__(daemon=True)
        self.random = random.Random(f"{seed} {type(self).__name__}")
        self.stopping = False
        self.failure = None
        self._rest_wanted = self._resting = False

    def rest(self):
        """Yields until the actor has finished what it was doing. It then waits for ``carry_on``."""
        self._rest_wanted = True
        while not self._resting:
            yield

    def carry_on(self):
        self._rest_wanted = False

    def _rest_if_wanted(self):
        while self._rest_wanted and not self.stopping:
            self._resting = True
            time.sleep(0.01)
        self._resting = False

    def run(self):
        try:
            self.act()
        except Exception:
            self.failure = f"a call raised what it should not:\n{traceback.format_exc()}"
        finally:
            connection.close()


class RollBackError(Exception):
    pass


class Client(Actor):
    """Starts workflows until it is stopped, at ``total`` in ``seconds``, children included."""

    def __init__(self, seed, total, seconds):
        super().__init__(seed)
        self.total, self.started, self._rate = total, 0, total / seconds
        self.acknowledged = []
        self._serial = 0
        # Every kind comes first once, so that the shortest run has them all.
        self._owed = deque(self.random.sample(KINDS, len(KINDS)))
        self._asked_for = deque()
        #: While this is set, new mailboxes have to wait for their letters.
        self.withholding, self._unsent = False, deque()
        #: The starts and sends that a failover may lose. Between failovers, only the latest.
        self._batches, self._mailed, self._doubting = [], [], False

    def ask_for(self, *kinds):
        """A fault wants a burst of each of these next."""
        self._asked_for += kinds

    @property
    def has_requests(self):
        return bool(self._asked_for)

    @property
    def has_started_every_kind(self):
        return not self._owed

    def doubt_from_now(self):
        self._doubting = True

    def reconcile(self):
        """Forgets the starts that a failover lost, and sends the letters again. Counts both.

        Only what was acknowledged while the standby lagged is excused. The client is at rest.
        """
        lost = Counter()
        for kind, orders in self._batches:
            ids = {order.id for order in orders}
            kept = set(insist(WorkflowStatus.objects.only("pk").in_bulk, ids))
            insist(Order.objects.filter(pk__in=ids - kept).delete)
            for id in (ids - kept).intersection(self.acknowledged):
                self.acknowledged.remove(id)
                self.started -= kind.size
                lost["starts lost"] += 1
        for orders in self._mailed:
            letters = Notification.objects.filter(destination_uuid__in=[o.id for o in orders])
            before = insist(letters.count)
            self._write_to(orders)
            lost["sends lost"] += insist(letters.count) - before
        self._doubting = False
        self._batches, self._mailed = [], []
        return lost

    def act(self):
        due = time.monotonic()
        queued = WorkflowStatus.objects.filter(status="ENQUEUED")
        while not self.stopping:
            self._send_letters()
            self._rest_if_wanted()
            if not self._asked_for:
                time.sleep(max(due - time.monotonic(), 0))
                if self.random.random() < 0.2:
                    while insist(queued.count) > _BACKLOG and not (
                        self.stopping or self._rest_wanted
                    ):
                        time.sleep(0.1)
            owed = self._asked_for or self._owed
            kind = owed[0] if owed else self.random.choices(KINDS, [k.weight for k in KINDS])[0]
            was_owed = bool(owed)
            # Only a burst reaches a queue's limit.
            count = (
                kind.burst
                if kind.workflow.definition.queue or owed is self._asked_for
                else self.random.randint(1, 8)
            )
            orders = [self._order(kind) for _ in range(count)]
            self._batches = [*(self._batches if self._doubting else []), (kind, orders)]
            if self._place(kind, orders):
                if was_owed:
                    owed.popleft()
                self.acknowledged += [order.id for order in orders]
                self.started += count * kind.size
                due = max(due, time.monotonic() - 0.5) + count * kind.size / self._rate
            if kind.workflow is workflows.mailbox:
                self._unsent.append(orders)
        self._send_letters()

    def _send_letters(self):
        while self._unsent and not self.withholding:
            orders = self._unsent.popleft()
            self._mailed = [*(self._mailed if self._doubting else []), orders]
            self._write_to(orders)

    def _order(self, kind):
        self._serial += 1
        n = self._serial
        return Order(f"w{n:07}", kind.status, str(n), kind.labels)

    def _place(self, kind, orders):
        """False if they may not have been placed. Then the ledger says whether they were."""
        manner = self.random.random()
        if manner < 0.2:
            insist(Order.objects.bulk_create, orders, ignore_conflicts=True)
            for order in orders:
                insist(self._start, kind, order)
            return True
        with may_fail(), suppress(RollBackError):
            with transaction.atomic():
                Order.objects.bulk_create(orders)
                for order in orders:
                    self._start(kind, order)
                if manner > 0.95:
                    raise RollBackError
            return True
        return False

    def _start(self, kind, order):
        n = int(order.result)
        args = (calls.meter_for(n), n) if kind.workflow is calls.metered else (n,)
        kind.workflow.using(
            id=order.id,
            priority=-(n % 10 == 0),
            delay=0.3 if n % 16 == 0 else None,
            partition=n % 5 if kind.workflow is workflows.locked else None,
        ).start(*args)

    def _write_to(self, orders):
        for letter in range(LETTERS):
            for order in orders:
                with suppress(dbos.WorkflowNotFound):
                    insist(dbos.send, order.id, letter, "letter", idempotency_key=letter)


class Operator(Actor):
    """Acts on recent workflows, and mostly on those that are running."""

    ACTIONS = (
        "resume",
        "pause",
        "cancel",
        "delete",
        "fork",
        "rewind",
        "retry",
        "amend",
        "hold_queue",
    )

    def __init__(self, seed, client):
        super().__init__(seed)
        self.done = Counter()
        self._client = client
        self._aborted = set()
        self._to_undo = deque()
        self._forks = 0

    def act(self):
        while not self.stopping:
            for action in self.random.sample(self.ACTIONS, len(self.ACTIONS)):
                time.sleep(0.04)
                if self._rest_wanted:
                    self._undo_all()
                    self._rest_if_wanted()
                while self._to_undo and self._to_undo[0][0] < time.monotonic():
                    insist(*self._to_undo.popleft()[1:])
                with may_fail(), suppress(dbos.WrongState):
                    if getattr(self, action)() is not False:
                        self.done[action] += 1
        self._undo_all()

    def _undo_all(self):
        while self._to_undo:
            insist(*self._to_undo.popleft()[1:])

    def _choose(self, action, statuses, allows=lambda kind, status: True):
        recent = self._client.acknowledged[-150:]
        rows = WorkflowStatus.objects.filter(status__in=statuses, parent_workflow_id=None)
        rows = rows.filter(pk__in=recent) if statuses != ["PENDING"] else rows
        # One that has run for longer may be a dead worker's, and acting on it would hide whether
        # the engine recovers it.
        rows = rows.exclude(status="PENDING", updated_at__lt=time.time() * 1000 - 400)
        found = [
            id
            for id, name, status in rows.values_list("pk", "name", "status")
            if len(id) == 8 and id not in self._aborted
            if not _KIND_NAMED[name].spared and allows(_KIND_NAMED[name], status)
        ]
        if not found:
            return None
        id = self.random.choice(found)
        Touch.objects.create(family=id, action=action)
        return id

    def _live(self):
        return self.random.choice([["PENDING"], ["PENDING", "SUSPENDED", "ENQUEUED", "DELAYED"]])

    def _later(self, *call):
        self._to_undo.append((time.monotonic() + 0.2, *call))

    def resume(self):
        return bool(id := self._choose("resume", self._live())) and dbos.resume(id)

    def pause(self):
        if not (id := self._choose("pause", self._live(), lambda kind, _: not kind.talks)):
            return False
        self._later(self._unpause, id)
        return dbos.cancel(id, compensate=False)

    def _unpause(self, id):
        # Its deadline may have come first, and set off its compensations.
        with suppress(dbos.WrongState):
            if id not in self._aborted:
                dbos.resume(id)

    def _abort(self, action, statuses):
        paused = {call[-1] for call in self._to_undo}
        if not (id := self._choose(action, statuses)) or id in paused:
            return False
        self._aborted.add(id)
        return getattr(dbos, action)(id, children=True)

    def cancel(self):
        return self._abort("cancel", self._live())

    def delete(self):
        return self._abort("delete", self.random.choice([self._live(), ["SUCCESS"]]))

    def _step(self):
        return self.random.choice([1, 2, 3, dbos.LAST_STEP, dbos.LAST_FAILURE])

    def fork(self):
        def allows(kind, status):
            return not kind.once and (status == "SUCCESS" or not kind.talks)

        if not (id := self._choose("fork", ["PENDING", "SUSPENDED", "SUCCESS", "ERROR"], allows)):
            return False
        self._forks += 1
        return dbos.fork(id, self._step(), new_id=f"{id}~{self._forks}")

    def rewind(self):
        id = self._choose("rewind", ["SUCCESS", "ERROR"], lambda kind, _: not kind.once)
        return bool(id) and dbos.rewind(id, self._step())

    def retry(self):
        """Retries the failed shipments. Other workflows must come to no harm by a retry."""

        def allows(kind, status):
            return kind.status == "SUCCESS" and kind.workflow is not workflows.shipment

        self.retry_shipments()
        id = self._choose("needless retry", ["SUSPENDED", "SUCCESS"], allows)
        return bool(id) and dbos.retry(id)

    def retry_shipments(self):
        """Some are retried by their own ids, and some by their children's."""
        failed = WorkflowStatus.objects.filter(status="ERROR", name=workflows.shipment.name)
        ids = [id for id in failed.values_list("pk", flat=True) if id not in self._aborted]
        Touch.objects.bulk_create(Touch(family=id, action="retry") for id in ids)
        if self.random.random() < 0.5:
            children = WorkflowStatus.objects.filter(parent_workflow_id__in=ids)
            ids = list(children.values_list("pk", flat=True))
        return ids and dbos.retry_many(ids)

    def amend(self):
        if not (id := self._choose("amend", self._live())):
            return False
        with transaction.atomic():
            dbos.set_attributes(id, {"seen": True}, merge=True)
            dbos.set_delay(id, 0.1)
            time.sleep(0.05)  # As a slow view would, with the row locked.
        return True

    def hold_queue(self):
        queue = self.random.choice(["limited", "rated", "locked"])
        self._later(dbos.queues.resume, queue)
        return dbos.queues.pause(queue)
