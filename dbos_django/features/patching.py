"""Patches: branches that let a workflow's code change while older runs are still live."""

from .. import arguments
from ..engine.durable_call import DurableCall, Work, awaitable, blocking
from ..engine.operations import remember
from ..status import StepName


def _marker(call: DurableCall, name: str) -> tuple[str, bool]:
    """A patch's step name, and whether the history has it at this position."""
    marker = StepName.PATCH + arguments.name(name, "patch name")
    found = call.body.history.steps.get(call.id)
    return marker, found is not None and found[0] == marker


def _patch(call: DurableCall, name: str) -> Work[bool]:
    """True, unless this workflow got past this point under code that had no such patch."""
    marker, is_marked = _marker(call, name)
    if is_marked or call.id > call.body.furthest_recorded:
        return remember(call, marker, lambda: True)
    call.reserve_ids(0)
    return _constant(False)


def _deprecate_patch(call: DurableCall, name: str) -> Work[bool]:
    """Takes the place of ``patch`` once no workflow needs the old branch. Always True."""
    marker, is_marked = _marker(call, name)
    if is_marked:
        return remember(call, marker, lambda: True)
    call.reserve_ids(0)
    return _constant(True)


async def _constant(value: bool) -> bool:
    return value


patch, apatch = blocking(_patch), awaitable(_patch)
deprecate_patch, adeprecate_patch = blocking(_deprecate_patch), awaitable(_deprecate_patch)
