"""Random sequences of operations, after each of which the engine must agree with a small model."""

import copy
from dataclasses import dataclass, field

import pytest
from django.db import transaction
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import WorkflowStatus
from tests.support.common import book, marks

pytestmark = pytest.mark.django_db

HOUR = 3600
LETTERS = 2
SETTINGS = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    stateful_step_count=30,
    suppress_health_check=list(HealthCheck),
)


class Machine(RuleBasedStateMachine):
    """Each sequence is rolled back, and the engine's clock with it."""

    def __init__(self):
        super().__init__()
        self._atomic = transaction.atomic()
        self._atomic.__enter__()

    def teardown(self):
        transaction.set_rollback(True)
        self._atomic.__exit__(None, None, None)


@dbos.workflow
def collector():
    """Steps: 1 and 4 receive, 2 and 5 book, 3 and 6 publish."""
    letters = []
    for _ in range(LETTERS):
        letters.append(letter := dbos.recv())
        book("read", letter)
        dbos.set_event("last", letter)
    return letters


@dataclass
class Collector:
    status: str = "ENQUEUED"
    steps: int = 0
    letters: list = field(default_factory=list)
    keys: set = field(default_factory=set)

    @property
    def live(self):
        return self.status in ("ENQUEUED", "DELAYED", "SUSPENDED")

    @property
    def last(self):
        return self.letters[self.steps // 3 - 1] if self.steps >= 3 else None

    def run(self):
        """Returns what it books."""
        reach = 3 * min(len(self.letters), LETTERS)
        booked = [self.letters[step // 3] for step in range(self.steps, reach) if step % 3 == 1]
        self.steps = reach
        self.status = "SUCCESS" if reach == 3 * LETTERS else "SUSPENDED"
        return booked

    def cut(self, step):
        self.status, self.steps = "ENQUEUED", min(self.steps, step - 1)
        return self


ids = st.sampled_from("abc")
steps = st.integers(1, 3 * LETTERS + 1)


class Lifecycle(Machine):
    def __init__(self):
        super().__init__()
        self.model, self.booked, self.sent = {}, [], 0
        self.start("a", delayed=False)

    def refused(self, error, call, *args, **kwargs):
        with pytest.raises(error):
            call(*args, **kwargs)

    @rule(id=ids, delayed=st.booleans())
    def start(self, id, delayed):
        handle = collector.using(id=id, delay=HOUR if delayed else None).start()
        assert handle.created == (id not in self.model)
        self.model.setdefault(id, Collector("DELAYED" if delayed else "ENQUEUED"))

    @rule(id=ids)
    def start_and_roll_back(self, id):
        with transaction.atomic():
            collector.using(id=id).start()
            dbos.send(id, "never")
            dbos.cancel(id)
            transaction.set_rollback(True)

    @rule(id=ids, key=st.sampled_from([None, "x", "y"]), then_drain=st.booleans())
    def send(self, id, key, then_drain):
        self.sent += 1
        if (model := self.model.get(id)) is None:
            return self.refused(dbos.WorkflowNotFound, dbos.send, id, self.sent)
        assert dbos.send(id, self.sent, idempotency_key=key) == model.live
        if model.live and key not in model.keys:
            model.letters.append(self.sent)
            model.keys |= {key} - {None}
        return self.drain() if then_drain else None

    @rule()
    def drain(self):
        testing.drain()
        for model in self.model.values():
            if model.status in ("ENQUEUED", "SUSPENDED"):
                self.booked += model.run()

    @rule()
    def wait_an_hour(self):
        testing.advance(HOUR)
        for model in self.model.values():
            if model.status == "DELAYED":
                model.status = "ENQUEUED"
        self.drain()

    @rule(id=ids)
    def cancel(self, id):
        live = id in self.model and self.model[id].live
        assert dbos.cancel(id) == [id] * live
        if live:
            self.model[id].status = "CANCELLED"

    @rule(id=ids)
    def resume(self, id):
        if id not in self.model:
            return self.refused(dbos.WorkflowNotFound, dbos.resume, id)
        if self.model[id].status != "SUCCESS":
            self.model[id].status = "ENQUEUED"
        dbos.resume(id)
        return None

    @rule(id=ids, step=steps, new_id=ids)
    def fork(self, id, step, new_id):
        if id not in self.model or new_id in self.model:
            error = dbos.WorkflowExists if id in self.model else dbos.WorkflowNotFound
            return self.refused(error, dbos.fork, id, step, new_id)
        self.model[new_id] = copy.deepcopy(self.model[id]).cut(step)
        dbos.fork(id, step, new_id)
        return None

    @rule(id=ids, step=steps)
    def rewind(self, id, step):
        if id not in self.model or self.model[id].live:
            error = dbos.WrongState if id in self.model else dbos.WorkflowNotFound
            return self.refused(error, dbos.rewind, id, step)
        self.model[id].cut(step)
        dbos.rewind(id, step)
        return None

    @rule(id=ids)
    def delete(self, id):
        assert dbos.delete(id) == (self.model.pop(id, None) is not None)

    @invariant()
    def agrees(self):
        assert sorted(marks("read")) == sorted(self.booked)
        rows = WorkflowStatus.objects.filter(name=collector.name)
        statuses = dict(rows.values_list("pk", "status"))
        assert statuses == {id: model.status for id, model in self.model.items()}
        for id, model in self.model.items():
            handle = dbos.handle(id)
            assert len(handle.steps()) == model.steps
            assert handle.progress().events.get("last") == model.last
            if model.status == "SUCCESS":
                assert handle.result() == model.letters[:LETTERS]


def test_the_life_cycle_follows_its_model():
    run_state_machine_as_test(Lifecycle, settings=SETTINGS)


locks = dbos.Queue("modelled locks", partition_concurrency=1)


@dbos.workflow(queue=locks)
def holder(name):
    dbos.compensate(book, "undone", name)
    book("entered", name)
    if not dbos.recv():
        raise ValueError(name)


@dataclass
class Job:
    id: str
    partition: str
    priority: int
    dedup_key: str | None
    entered: bool = False
    #: The message that it has been sent: whether to succeed.
    verdict: bool | None = None


class Locks(Machine):
    """Partitions as locks, with priorities, deduplication, pauses and compensations."""

    def __init__(self):
        super().__init__()
        self.live, self.entered, self.undone, self.owed = [], [], [], []
        self.paused, self.count = False, 0

    @rule(
        partition=st.sampled_from("pq"),
        priority=st.integers(0, 2),
        key=st.sampled_from([None, None, "k"]),
    )
    def start(self, partition, priority, key):
        self.count += 1
        id = f"{partition}{self.count}"
        start = holder.using(id=id, partition=partition, priority=priority, dedup_key=key)
        twin = next((job for job in self.live if key and job.dedup_key == key), None)
        assert start.start(id).id == (twin.id if twin else id)
        if twin is None:
            self.live.append(Job(id, partition, priority, key))

    @rule(index=st.integers(0, 3), verdict=st.booleans())
    def release(self, index, verdict):
        for job in [job for job in self.live if job.verdict is None][index : index + 1]:
            dbos.send(job.id, verdict)
            job.verdict = verdict

    @rule(index=st.integers(0, 3))
    def cancel(self, index):
        for job in self.live[index : index + 1]:
            dbos.cancel(job.id)
            self.live.remove(job)
            self.owed += [job.id] * job.entered

    @rule()
    def pause_or_resume(self):
        self.paused = not self.paused
        (dbos.queues.pause if self.paused else dbos.queues.resume)(locks)

    @rule()
    def drain(self):
        testing.drain()
        if self.paused:
            return
        self.undone, self.owed = self.undone + self.owed, []
        for partition in "pq":
            line = [job for job in self.live if job.partition == partition]
            for job in sorted(line, key=lambda job: (not job.entered, job.priority)):
                self.entered += [job.id] * (not job.entered)
                job.entered = True
                if job.verdict is None:
                    break
                self.live.remove(job)
                self.undone += [job.id] * (not job.verdict)

    @invariant()
    def agrees(self):
        for partition in "pq":
            entered = [id for id in marks("entered") if id.startswith(partition)]
            assert entered == [id for id in self.entered if id.startswith(partition)]
        assert sorted(marks("undone")) == sorted(self.undone)
        live = WorkflowStatus.objects.live().filter(name=holder.name).values_list("pk", flat=True)
        assert set(live) == {job.id for job in self.live}


def test_partitions_and_compensations_follow_their_model():
    run_state_machine_as_test(Locks, settings=SETTINGS)
