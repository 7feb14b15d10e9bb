"""Decides whether a failed attempt of a step or a task is followed by another, and how soon."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from random import SystemRandom
from typing import Any, TypeAlias

from .. import arguments
from ..errors import BadSignature, InvalidArgument, Retry, SerializationError, UsageError
from ..formatting import did_you_mean

RetryOn: TypeAlias = (
    type[BaseException] | tuple[type[BaseException], ...] | Callable[[Exception], bool]
)

# A project's call of random.seed() must not make all of its workers retry in step.
_random = SystemRandom()


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """A retry policy holds the options of a step that concern its retries. Delays are seconds."""

    retries: int = 0
    retry_delay: float = 1
    backoff: float = 2
    max_retry_delay: float = 3600
    jitter: bool = True
    retry_on: RetryOn = Exception

    def next_delay(
        self, attempt: int, error: BaseException, now: int
    ) -> tuple[BaseException, float | None]:
        """Returns the error to save, and the seconds until the next attempt if there is one."""
        # Another attempt would repeat the step's effects only to be refused in the same way.
        if not isinstance(error, Exception) or isinstance(error, SerializationError | UsageError):
            return error, None
        if attempt > self.retries:
            return error, None
        try:
            if isinstance(error, Retry):
                if error.after is not None:
                    return error, _seconds_until(error.after, now)
            elif not self.applies_to(error):
                return error, None
        except Exception as mistake:
            return mistake, None
        return error, self._usual_delay(attempt)

    def applies_to(self, error: Exception) -> bool:
        """Returns whether ``retry_on`` allows another attempt after this error."""
        rule = self.retry_on
        return isinstance(error, rule) if isinstance(rule, type | tuple) else rule(error)

    def _usual_delay(self, attempt: int) -> float:
        try:
            grown = self.retry_delay * float(self.backoff) ** (attempt - 1)
        except OverflowError:
            grown = self.max_retry_delay if self.retry_delay else 0
        return min(grown, self.max_retry_delay) * (_random.uniform(0.5, 1) if self.jitter else 1)


def _seconds_until(after: object, now: int) -> float:
    """Returns the delay that a ``Retry`` asks for. A time that has passed means at once."""
    if isinstance(after, datetime):
        return max(arguments.epoch_ms(after, "Retry's after") - now, 0) / 1000
    return arguments.wait_ms(after, "Retry's after") / 1000


def retry_policy(**options: Any) -> RetryPolicy:
    """Checks retry options as a user has written them."""
    for name in options.keys() - _CHECKS.keys():
        advice = did_you_mean(name, _CHECKS, "Check its spelling.")
        raise BadSignature(f"There is no option {name!r}. {advice}")
    return RetryPolicy(**{name: _CHECKS[name](value, name) for name, value in options.items()})


def _factor(value: object, what: str) -> float:
    if not isinstance(value, int | float) or not value >= 1:
        raise InvalidArgument(
            f"{what} must be a number of at least 1, not {arguments.shown(value)}."
        )
    return value


def _rule(value: Any, what: str) -> object:
    if isinstance(value, list | tuple):
        return tuple(value)
    if not (value is None or callable(value)):
        raise InvalidArgument(
            f"{what} must be exception types or a predicate, not {arguments.shown(value)}."
        )
    return Exception if value is None else value


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "retries": arguments.integer,
    "retry_delay": arguments.seconds,
    "backoff": _factor,
    "max_retry_delay": arguments.seconds,
    "jitter": arguments.flag,
    "retry_on": _rule,
}
