"""Patches: branches that let a workflow's code change while older workflows are still live.

``if dbos.patch("name"):`` guards the new code. A workflow that reaches it for the first time saves
a marker checkpoint and takes the new branch. One whose history already goes past that point without
a marker takes the old branch, and the call then uses no step id.
"""

from .. import arguments
from ..engine.durable_call import DurableCall, Work, async_form, sync_form
from ..engine.operations import remember
from ..status import StepName


def _patch(call: DurableCall, name: str) -> Work[bool]:
    """Returns True, unless the workflow passed this point before the patch was in the code."""
    marker, is_marked = _marker(call, name)
    if is_marked or call.id > call.body.furthest_recorded:
        # If a later call were saved and the marker were not, a replay would take the old branch.
        call.is_barrier = True
        return remember(call, marker, lambda: True)
    call.reserve_ids(0)
    return _constant(False)


def _deprecate_patch(call: DurableCall, name: str) -> Work[bool]:
    """Replaces ``patch`` once no workflow needs the old branch. Always returns True.

    It accepts a marker that is already in the history, and saves no new one.
    """
    marker, is_marked = _marker(call, name)
    if is_marked:
        return remember(call, marker, lambda: True)
    call.reserve_ids(0)
    return _constant(True)


def _marker(call: DurableCall, name: str) -> tuple[str, bool]:
    """Returns the patch's step name, and whether the history has it at this call's position."""
    marker = StepName.PATCH + arguments.name(name, "patch name")
    found = call.body.history.steps.get(call.id)
    if found is None:
        return marker, False
    recorded_name, *_ = found
    return marker, recorded_name == marker


async def _constant(value: bool) -> bool:
    return value


patch, apatch = sync_form(_patch), async_form(_patch)
deprecate_patch, adeprecate_patch = sync_form(_deprecate_patch), async_form(_deprecate_patch)
