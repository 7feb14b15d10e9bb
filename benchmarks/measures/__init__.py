"""Each measure does some work, checks that it was done right, and returns its figures."""

from ..rows import Figures


def pace(count: int, seconds: float) -> Figures:
    return {"rate": count / seconds, "seconds": seconds}


def numbers(count: int) -> list[tuple[object, ...]]:
    """Arguments for a batch of workflows."""
    return [(number,) for number in range(count)]
