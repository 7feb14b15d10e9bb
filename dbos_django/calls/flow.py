"""Calls that change how a workflow goes on: compensation, patches and starting over."""

from typing import Any, NoReturn, ParamSpec

from asgiref.sync import markcoroutinefunction

from .. import arguments, causes, serialization
from ..errors import InvalidArgument
from ..execution import registry
from ..execution.call import Call, Work, awaitable, blocking, drive
from ..execution.fingerprints import fingerprint
from ..execution.helper import remember
from ..execution.results import ContinuedAsNew, Released
from ..execution.scope import current
from ..failures import is_code_error
from ..status import UNDO_WORKFLOW, StepName
from ..store.outcomes import Outcome
from .steps import Step
from .workflows import workflow

P = ParamSpec("P")


async def _compensate(
    call: Call, step: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    run = call.body
    definition = step.definition if isinstance(step, Step) else None
    if not definition or registry.find_step(definition.name, definition.origin) is not definition:
        raise InvalidArgument(
            f"compensate() needs a @step or @transaction function that is defined at the top of a "
            f"module, where another process can find it, not {step!r}."
        )
    definition.check_arguments(args, kwargs)
    entry = {
        "step": definition.name,
        "origin": definition.origin,
        "args": list(args),
        "kwargs": kwargs,
    }
    call.fingerprints = [fingerprint(definition.name, args, kwargs)]
    await remember(call, StepName.COMPENSATE, lambda: entry)
    run.compensates = True


def compensate(step: Step[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Has a step run if the workflow fails or is cancelled. The last one registered runs first.

    Call it before the step that it undoes, so that no cancel can fall between the two. The undo
    must therefore cope with that step never having run.
    """
    drive(_compensate(Call("compensate", is_async=False), step, args, kwargs))


@markcoroutinefunction
def acompensate(step: Step[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Work[None]:
    call = Call("acompensate", is_async=True)
    return call.result(_compensate(call, step, args, kwargs))


@workflow(name=UNDO_WORKFLOW)
def undo(compensations: list[tuple[str, str]]) -> None:
    """Runs the compensations. One that fails does not keep the others from running."""
    run: Any = current.get()
    run.compensates = True  # So a bug in a compensation blocks the undo until it is mended.
    errors = []
    for text, format in reversed(compensations):
        call = Call("undo", is_async=False)
        call.take(0)
        entry = call.decode(Outcome(text, None, format))
        definition = registry.find_step(entry["step"], entry["origin"])
        if definition is None:
            raise run.halt(Released(causes.MissingStep(entry["step"]), seconds=10))
        try:
            Step(definition)(*entry["args"], **entry["kwargs"])
        except Exception as error:
            errors.append(error)
    if errors:
        run.failures.group(errors)
        bugs = [error for error in errors if is_code_error(error, run.definition.pause_on)]
        raise (bugs or errors)[0]


def _marker(call: Call, name: str) -> tuple[str, bool]:
    """A patch's step name, and whether the history has it at this position."""
    marker = StepName.PATCH + arguments.name(name, "patch name")
    found = call.body.history.steps.get(call.id)
    return marker, found is not None and found[0] == marker


def _patch(call: Call, name: str) -> Work[bool]:
    """True, unless this workflow got past this point under code that had no such patch."""
    marker, is_marked = _marker(call, name)
    if is_marked or call.id > call.body.frontier:
        return remember(call, marker, lambda: True)
    call.take(0)
    return _constant(False)


def _deprecate_patch(call: Call, name: str) -> Work[bool]:
    """Takes the place of ``patch`` once no workflow needs the old branch. Always True."""
    marker, is_marked = _marker(call, name)
    if is_marked:
        return remember(call, marker, lambda: True)
    call.take(0)
    return _constant(True)


async def _constant(value: bool) -> bool:
    return value


def continue_as_new(*args: Any, **kwargs: Any) -> NoReturn:
    """Starts the workflow over under the same id, with these arguments and an empty history."""
    where = current.get()
    call = Call("continue_as_new", is_async=getattr(where, "overlap", None) is not None)
    run = call.body
    run.definition.check_arguments(args, kwargs)
    inputs = serialization.dump_arguments(args, kwargs)
    raise run.halt(run.unread(call.id) or ContinuedAsNew(inputs))


def acontinue_as_new(*args: Any, **kwargs: Any) -> Work[NoReturn]:
    """The same. Neither form returns, so an async workflow can use either."""
    continue_as_new(*args, **kwargs)


patch, apatch = blocking(_patch), awaitable(_patch)
deprecate_patch, adeprecate_patch = blocking(_deprecate_patch), awaitable(_deprecate_patch)
