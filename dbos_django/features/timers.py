"""Sleeping, the current time and random values, in forms that a workflow's body can use.

A body must behave the same way on every replay, so each of these calls saves its value as a
checkpoint the first time, and returns the saved value after that.
"""

import random as _stdlib_random
from datetime import datetime
from uuid import UUID, uuid4

from .. import arguments, causes
from ..arguments import Duration
from ..engine import suspending
from ..engine.durable_call import DurableCall, async_form, sync_form
from ..engine.operations import remember
from ..status import StepName


async def _sleep(call: DurableCall, duration: Duration) -> None:
    """Waits for a duration. The wait survives crashes and deploys, and holds no thread."""
    span = arguments.wait_ms(duration, "duration")
    # The run's clock is rounded down, so add a millisecond to make sure of the full duration.
    await _sleep_to(call, call.body.now() + span + (span > 0))


async def _sleep_until(call: DurableCall, when: datetime) -> None:
    """Sleeps until a datetime. If that has already passed, it returns at once."""
    await _sleep_to(call, arguments.epoch_ms(when, "when"))


async def _sleep_to(call: DurableCall, moment: int) -> None:
    """Saves the wake time, given in epoch milliseconds, and waits for the saved time."""
    # A replay does not compare a sleep's arguments. A deploy may change the duration, and a sleep
    # has no result that could go to the wrong call.
    call.fingerprints = ()
    # As in DBOS, the checkpoint comes first and holds the wake time in epoch seconds.
    seconds = await remember(call, StepName.SLEEP, lambda: moment / 1000, ends_at=moment)
    await suspending.until(call, round(seconds * 1000), causes.Timer())
    if call.pending is not None:
        call.pending.ready_at = round(seconds * 1000)


async def _now(call: DurableCall) -> datetime:
    """Returns the database's current time, in UTC."""
    return await remember(call, StepName.NOW, lambda: arguments.from_epoch_ms(call.body.now()))


async def _random(call: DurableCall) -> float:
    """Returns a random number that is at least 0 and less than 1."""
    return await remember(call, StepName.RANDOM, _stdlib_random.random)


async def _uuid(call: DurableCall) -> UUID:
    """Returns a random UUID."""
    return await remember(call, StepName.UUID, uuid4)


sleep, asleep = sync_form(_sleep), async_form(_sleep)
sleep_until, asleep_until = sync_form(_sleep_until), async_form(_sleep_until)
now, anow = sync_form(_now), async_form(_now)
random, arandom = sync_form(_random), async_form(_random)
uuid, auuid = sync_form(_uuid), async_form(_uuid)
