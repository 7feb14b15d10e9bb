"""The computing step that every contender runs."""

_TERMS = 900_000


def compute(number: int) -> int:
    """Keeps the GIL for some tens of milliseconds, and returns ``number + 1``."""
    total = 0
    for term in range(_TERMS):
        total += 2 * term + 1
    return number + total // _TERMS**2  # The first n odd numbers add up to n squared.
