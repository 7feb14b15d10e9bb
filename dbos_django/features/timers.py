"""Time and chance, recorded so that a replay sees the same."""

import random as _chance
from datetime import datetime
from uuid import UUID, uuid4

from .. import arguments, causes
from ..arguments import Duration
from ..engine import suspending
from ..engine.durable_call import DurableCall, awaitable, blocking
from ..engine.operations import remember
from ..status import StepName


async def _sleep_to(call: DurableCall, moment: int) -> None:
    call.fingerprints = ()  # Two sleeps have no results to swap, and a deploy may edit both.
    # As in DBOS, the checkpoint comes first and holds the wake time in epoch seconds.
    seconds = await remember(call, StepName.SLEEP, lambda: moment / 1000, ends_at=moment)
    await suspending.until(call, round(seconds * 1000), causes.Timer())


async def _sleep(call: DurableCall, duration: Duration) -> None:
    """Waits, through any crash or deploy, and holds no thread while it does."""
    span = arguments.wait_ms(duration, "duration")
    # The run's clock is rounded down, and a sleep must not come out short.
    await _sleep_to(call, call.body.now() + span + (span > 0))


async def _sleep_until(call: DurableCall, when: datetime) -> None:
    """``sleep``, to a moment. One that has passed is no error."""
    await _sleep_to(call, arguments.epoch_ms(when, "when"))


async def _now(call: DurableCall) -> datetime:
    """The database's time, in UTC."""
    return await remember(call, StepName.NOW, lambda: arguments.from_epoch_ms(call.body.now()))


async def _random(call: DurableCall) -> float:
    """A number from 0 up to 1."""
    return await remember(call, StepName.RANDOM, _chance.random)


async def _uuid(call: DurableCall) -> UUID:
    """A random UUID."""
    return await remember(call, StepName.UUID, uuid4)


sleep, asleep = blocking(_sleep), awaitable(_sleep)
sleep_until, asleep_until = blocking(_sleep_until), awaitable(_sleep_until)
now, anow = blocking(_now), awaitable(_now)
random, arandom = blocking(_random), awaitable(_random)
uuid, auuid = blocking(_uuid), awaitable(_uuid)
