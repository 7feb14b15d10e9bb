"""The transactional helper, through which every engine operation and ``@transaction`` step goes.

| Called from | It does                                                                          |
|-------------|----------------------------------------------------------------------------------|
| A body      | Replays the step, or else commits the work and its checkpoint under the fence    |
| A step      | Records nothing, and commits the work only while the caller owns the workflow    |
| Elsewhere   | A plain transaction, or the caller's open one                                    |
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeAlias, TypeVar

from ..store import fence, history
from ..store.db import Db
from ..store.outcomes import Outcome
from .call import Call
from .run import Run
from .scope import StepScope, current
from .transactions import Transaction
from .waits import until_allowed

T = TypeVar("T")

#: What a call has to record, by distance from its first step id. Most have one entry, at 0.
Outcomes: TypeAlias = dict[int, Outcome]


async def perform(
    call: Call,
    name: str,
    work: Callable[[Db], T],
    *,
    single: bool = False,
    repeatable: bool = False,
) -> T:
    """Runs an operation that writes, from wherever it was called."""
    if call.run is None:
        return await unrecorded(call, work, single=single, repeatable=repeatable)
    outcome = call.recorded(name)
    if outcome is None:
        outcome = (await record(call, name, lambda db: {0: Outcome.of(work(db))}))[0]
    result: T = call.deliver(name, outcome)
    return result


async def shortcut(call: Call, name: str, statement: Callable[[Db, history.Seal], bool]) -> bool:
    """Tries a body's call as one statement that holds its own fence and checkpoint.

    False means that nothing happened. ``perform`` must follow, which also records any refusal.
    After a lost answer the execution stops, and its replay finds out.
    """
    run = call.run
    if run is None or call.id <= run.frontier or not run.may_work():
        return False
    seal = history.Seal(
        caller=run.id,
        owner=run.claim.owner,
        after=[],
        step=call.id,
        step_name=name,
        fingerprint=call.fingerprint(),
        now=run.now(),
    )
    transaction = Transaction(work=lambda db: statement(db, seal), run=run, single=True)

    def commit() -> bool:
        seal["after"] = run.witnesses.copy()
        if written := transaction.commit():
            run.witnesses.replace(seal["after"], call.id)
        return written

    try:
        return await call.offload(partial(_off_the_body, commit))
    except Exception:
        return False


async def read(call: Call, name: str, work: Callable[[Db], T]) -> T:
    """Runs an operation that only reads. A body records the answer, so that a replay has it."""
    if call.run is None:
        return await look(call, work)
    return await perform(call, name, work)


async def look(call: Call, work: Callable[[Db], T]) -> T:
    transaction = Transaction(work=work, run=call.caller, single=True, repeatable=True)
    return await call.offload(transaction.commit)


def in_one_transaction(fn: Callable[[], T]) -> T:
    """Commits the calls and the ORM writes that ``fn`` makes together, with the same retries."""
    return Transaction(work=lambda db: fn()).commit()


async def unrecorded(
    call: Call, work: Callable[[Db], T], *, single: bool = False, repeatable: bool = False
) -> T:
    transaction = Transaction(work=work, run=call.caller, single=single, repeatable=repeatable)
    # A @transaction step's own check comes last, so that a long one holds up no cancel.
    if (scope := call.scope) is not None and scope.transactional != threading.get_ident():
        transaction.seal = lambda db, _: _hold(db, scope.run, scope.witnesses)
    return await call.offload(transaction.commit)


async def record(
    call: Call, name: str, work: Callable[[Db], Outcomes], started: int | None = None
) -> Outcomes:
    """Commits work with its checkpoints. If it fails, its error is the checkpoint."""
    run = call.body
    if not run.may_work():
        await until_allowed(call)
    started = started or run.now()
    try:
        return await call.offload(partial(_off_the_body, sealed(call, name, work, started).commit))
    except Exception as error:
        outcome = Outcome.raising(error)
    await call.checkpoint(name, outcome, started)
    return {0: outcome}


def sealed(
    call: Call,
    name: str,
    work: Callable[[Db], Outcomes],
    started: int,
    step: StepScope | None = None,
    isolation: str = "READ COMMITTED",
) -> Transaction[Outcomes]:
    """A transaction that ends with the ownership check and the checkpoints of its work."""
    run = call.body
    positions: list[int] = []
    checked: list[int] = []
    server = None

    def before(db: Db) -> None:
        # Taken now, since the transaction's snapshot may not show a later checkpoint.
        nonlocal server
        checked[:] = run.witnesses
        if isolation == "SERIALIZABLE" and checked:
            server = history.check_witnesses(db, run.id, run.claim.owner, checked)
            if server is None:
                raise run.lose()

    def seal(db: Db, outcomes: Outcomes) -> None:
        now = run.now()
        positions[:] = [call.id + offset for offset in outcomes]
        rows = [
            history.checkpoint(call.id + at, name, outcome, started, now, call.fingerprint(at))
            for at, outcome in outcomes.items()
        ]
        after = checked if server is None else []
        if rows and not history.seal(db, run.id, run.claim.owner, after, rows, server):
            raise run.lose()

    def committed(db: Db) -> bool:
        # The commit may still be under way. It holds the row, so wait for that and then look.
        _hold(db, run, checked)
        return bool(positions) and history.has_step(db, run.id, positions[0])

    def note_commit() -> None:
        if positions:
            run.witnesses.replace(checked, positions[0])

    return Transaction(
        work=work,
        run=run,
        before=before,
        seal=seal,
        committed=committed,
        on_commit=note_commit,
        step=step,
        isolation=isolation,
    )


def _hold(db: Db, run: Run, after: list[int]) -> None:
    if not fence.hold(db, run.id, run.claim.owner, after):
        raise run.lose()


def _off_the_body(fn: Callable[[], T]) -> T:
    """The engine's queries, and signal receivers' too, are not the body's and are allowed."""
    token = current.set(None)
    try:
        return fn()
    finally:
        current.reset(token)
