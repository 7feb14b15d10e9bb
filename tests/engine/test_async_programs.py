"""Random concurrent programs replay exactly, wherever they crash and however long steps take.

A program notes everything that happens to it, and passes a digest of those notes to each step. So
if any run went another way than an earlier one, some step id would see two digests.

``DBOS_PROGRAMS=500`` tries more programs.
"""

import asyncio
import itertools
import os
import random
from collections import defaultdict
from contextlib import suppress
from hashlib import sha256

import anyio
import pytest
from django.db import transaction

import dbos_django as dbos
from dbos_django import serialization
from dbos_django.engine.run_results import Released, Succeeded
from dbos_django.inspection import export
from dbos_django.models import JournalRow, Notification
from dbos_django.testing.driving import Driver
from dbos_django.testing.host import InlineHost
from tests.support.common import wait_until

MESSAGES = 3
SWAPPED = "A call got the result of another"
SEEDS = range(int(os.environ.get("DBOS_PROGRAMS", "8")))
LEAVES = ["step"] * 5 + ["fail", "sync", "sleep", "nap", "recv", "recv", "child", "clock", "select"]
BRANCHES = ["sequence", "gather", "group", "race", "completed", "anyio", "pipeline"]
WRAPPERS = ["wait_for", "timeout", "move_on", "shield", "lock", "cleanup", "background"]

timings = random.Random()
digests = defaultdict(set)


def generate(choose, depth):
    if depth == 0 or choose.random() < 0.1 * (3 - depth):
        return [choose.choice(LEAVES)]
    if depth < 3 and choose.random() < 0.4:
        return [choose.choice(WRAPPERS), generate(choose, depth - choose.randrange(2))]
    parts = [generate(choose, depth - 1) for _ in range(choose.choice([2, 2, 3]))]
    return [choose.choice(BRANCHES), *parts]


def witness(digest):
    here = dbos.current()
    digests[here.workflow_id, here.step_id].add(digest)
    return digest


@dbos.step
async def echo(digest, fails=False):
    witness(digest)
    await asyncio.sleep(timings.choice([0, 0, 0.001, 0.004]))
    if fails:
        raise ValueError(digest)
    return digest


@dbos.step
def echo_on_thread(digest):
    return witness(digest)


@dbos.workflow
def child(digest):
    return digest


class Interpreter:
    def __init__(self, long):
        self.long = long
        self.notes, self.received, self.mutex, self.left = [], [], asyncio.Lock(), []

    @property
    def digest(self):
        return sha256(repr(self.notes).encode()).hexdigest()[:12]

    async def run(self, node, path):
        kind, *parts = node
        branches = [lambda n=n, p=part: self.run(p, f"{path}.{n}") for n, part in enumerate(parts)]
        self.notes.append(f"{path} begins")
        try:
            self.notes.append(f"{path} gives {await getattr(self, kind)(*branches)}")
        except asyncio.CancelledError:
            self.notes.append(f"{path} is cancelled")
            raise
        return path

    async def own_result(self, fn):
        digest = self.digest
        if await fn(digest) != digest:
            self.notes.append(SWAPPED)

    async def step(self):
        await self.own_result(echo)

    async def sync(self):
        await self.own_result(echo_on_thread)

    async def child(self):
        await self.own_result(child)

    async def fail(self):
        await echo(self.digest, fails=True)

    async def sleep(self):
        await asyncio.sleep(0.002)

    async def nap(self):
        await dbos.asleep(self.long)

    async def clock(self):
        return asyncio.get_running_loop().time()

    async def recv(self):
        if (message := await dbos.arecv(timeout=2 * self.long, default=None)) is not None:
            self.received.append(message)
        return message

    async def select(self):
        return await dbos.aselect(echo(self.digest), echo(self.digest), dbos.timer(0.003))

    async def sequence(self, *branches):
        return [await self.guarded(branch) for branch in branches]

    async def guarded(self, branch):
        try:
            return await branch()
        except (ValueError, ExceptionGroup) as error:
            return repr(error)

    async def gather(self, *branches):
        return await asyncio.gather(*(branch() for branch in branches))

    async def group(self, *branches):
        async with asyncio.TaskGroup() as group:
            for branch in branches:
                group.create_task(branch())

    async def anyio(self, *branches):
        async with anyio.create_task_group() as group:
            for branch in branches:
                group.start_soon(branch)

    async def race(self, *branches):
        tasks = [asyncio.create_task(self.guarded(branch)) for branch in branches]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        return [task.result() for task in done], [tasks.index(task) for task in pending]

    async def completed(self, *branches):
        return [await one for one in asyncio.as_completed([self.guarded(b) for b in branches])]

    async def pipeline(self, *branches):
        queue = asyncio.Queue(1)

        async def produce(branch):
            await queue.put(await self.guarded(branch))

        self.left += [asyncio.create_task(produce(branch)) for branch in branches]
        return [(await queue.get(), await self.step()) for _ in branches]

    async def wait_for(self, branch):
        with suppress(TimeoutError):
            return await asyncio.wait_for(branch(), 0.004)

    async def timeout(self, branch):
        with suppress(TimeoutError):
            async with asyncio.timeout(self.long / 3):
                return await branch()

    async def move_on(self, branch):
        with anyio.move_on_after(0.004):
            return await branch()

    async def shield(self, branch):
        return await asyncio.shield(branch())

    async def lock(self, branch):
        async with self.mutex:
            await self.step()
        return await branch()

    async def cleanup(self, branch):
        try:
            return await branch()
        finally:
            with anyio.CancelScope(shield=True):
                await self.step()

    async def background(self, branch):
        self.left.append(asyncio.create_task(branch()))


@dbos.workflow
async def interpret(program, long=30):
    interpreter = Interpreter(long)
    await interpreter.guarded(lambda: interpreter.run(program, "0"))
    return interpreter.notes, interpreter.received


class CrashingHost(InlineHost):
    """It crashes just before or just after one write, and again a few writes later."""

    def __init__(self, crash_at):
        super().__init__()
        self.points, self._crash_at = 0, (crash_at, crash_at + timings.randrange(2, 12))

    def crashes(self):
        self.points += 1
        return self.points in self._crash_at

    def save(self, writer, row):
        return not self.crashes() and super().save(writer, row) and not self.crashes()

    def conclude(self, run, result):
        super().conclude(run, Released() if self.crashes() else result)


def check(handle):
    notes, received = handle.result(0)
    assert SWAPPED not in notes
    assert {key: seen for key, seen in digests.items() if len(seen) > 1} == {}
    replayed = export.replay_exported(export.export(handle.id))
    assert isinstance(replayed, Succeeded), replayed
    assert serialization.load(*replayed.output)[0] == notes
    return received


def check_messages(handle, received):
    taken = Notification.objects.filter(destination_uuid=handle.id, consumed=True).count()
    assert received == list(range(taken)), "A message was lost"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_concurrent_program_replays_after_a_crash_at_any_point(db, seed):
    program = generate(random.Random(seed), 3)
    timings.seed(seed)
    for crash_at in itertools.count(1):
        digests.clear()
        with transaction.atomic():
            handle, host = interpret.start(program), CrashingHost(crash_at)
            dbos.send_many([(handle.id, number) for number in range(MESSAGES)])
            Driver(host).finish(handle)
            check_messages(handle, check(handle))
            transaction.set_rollback(True)
        if host.points < crash_at:
            break


@pytest.mark.parametrize("seed", SEEDS)
def test_a_concurrent_program_can_be_forked_or_rewound_at_any_step(db, seed):
    timings.seed(seed)
    source = interpret.start(generate(random.Random(-seed - 1), 3))
    dbos.send_many([(source.id, number) for number in range(MESSAGES)])
    Driver().finish(source)
    last = max((step.function_id for step in source.steps()), default=1)
    for restart, step in [
        *((dbos.fork, n) for n in range(1, last + 2)),
        (dbos.rewind, last // 2 + 1),
    ]:
        digests.clear()
        handle = restart(source.id, step)
        Driver().finish(handle)
        check(handle)


def test_concurrent_programs_replay_when_their_commits_are_grouped(start_worker):
    handles = interpret.start_many((generate(random.Random(seed), 3), 0.3) for seed in range(60))
    dbos.send_many([(handle.id, number) for handle in handles for number in range(MESSAGES)])
    first = start_worker()
    wait_until(JournalRow.objects.filter(number=3).exists)
    first.stop()
    start_worker()
    dbos.gather(handles, timeout=60)
    for handle in handles:
        check_messages(handle, check(handle))
