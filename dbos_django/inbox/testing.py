"""Helpers for testing workflows that use the inbox."""

from collections.abc import Mapping
from typing import Any

from asgiref.sync import sync_to_async

from ..testing import drain
from .models import Assignment, for_user

__all__ = ["aanswer", "answer"]


def answer(
    user: Any, data: Mapping[str, Any], files: Any = None, *, title: str | None = None
) -> Assignment:
    """Runs workflows, answers the one assignment that waits for the user, and runs them again.

    If several are waiting, ``title`` chooses one. It fails if the form is not valid.
    """
    drain()
    waiting = list(for_user(user))
    chosen = [each for each in waiting if title in (None, each.title)]
    if len(chosen) != 1:
        wanted = "one assignment" if title is None else f"one with the title {title!r}"
        raise AssertionError(
            f"Expected {wanted} to be waiting for {user}, who has {[a.title for a in waiting]}."
        )
    form = chosen[0].submit(user, data, files)
    if not form.is_valid():
        raise AssertionError(f"The answer is not valid:\n{form.errors.as_text()}")
    drain()
    answered: Assignment = Assignment.objects.visible().get(pk=chosen[0].pk)
    return answered


aanswer = sync_to_async(answer)
