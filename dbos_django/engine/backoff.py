"""Decides whether a failed attempt of a step is followed by another, and how soon."""

from datetime import datetime
from random import SystemRandom

from .. import arguments
from ..errors import InvalidArgument, Retry, SerializationError, UsageError
from .definitions import StepDefinition

# A project's call of random.seed() must not make all of its workers retry in step.
_random = SystemRandom()


def next_delay(
    step: StepDefinition, attempt: int, error: BaseException, now: int
) -> tuple[BaseException, float | None]:
    """Returns the error to save, and the seconds until the next attempt if there is to be one."""
    # Another attempt would repeat the step's effects only to be refused in the same way.
    if not isinstance(error, Exception) or isinstance(error, SerializationError | UsageError):
        return error, None
    if attempt > step.retries:
        return error, None
    if isinstance(error, Retry):
        try:
            asked = _asked_delay(error, now)
        except InvalidArgument as refusal:
            refusal.__cause__ = error
            return refusal, None
        return error, _usual_delay(step, attempt) if asked is None else asked
    rule = step.retry_on
    try:
        if not (isinstance(error, rule) if isinstance(rule, type | tuple) else rule(error)):
            return error, None
    except Exception as broken_rule:
        return broken_rule, None
    return error, _usual_delay(step, attempt)


def _asked_delay(retry: Retry, now: int) -> float | None:
    """Returns the seconds that a ``Retry`` asks for. A time that has passed means at once."""
    if (after := retry.after) is None:
        return None
    if isinstance(after, datetime):
        return max(arguments.epoch_ms(after, "Retry's after") - now, 0) / 1000
    return arguments.wait_ms(after, "Retry's after") / 1000


def _usual_delay(step: StepDefinition, attempt: int) -> float:
    try:
        delay = min(step.retry_delay * float(step.backoff) ** (attempt - 1), step.max_retry_delay)
    except OverflowError:
        delay = step.max_retry_delay if step.retry_delay else 0
    return delay * _random.uniform(0.5, 1) if step.jitter else delay
