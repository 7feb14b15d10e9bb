"""Makes sure that an async generator which a body leaves unfinished is closed within that body.

asyncio closes such a generator wherever it happens to be collected. Its ``finally`` block would
then make its durable calls outside any workflow, or even in another one.
"""

import sys
import weakref
from collections.abc import Iterator
from contextvars import Context, copy_context
from typing import Any

from .pending_calls import AsyncBody, current_body

#: The body that began each generator, by the generator's id. Weak references cannot tell that to
#: the finalizer, because they are cleared before it is called.
_owners: dict[int, AsyncBody] = {}


def install_hooks() -> None:
    """Adds to the hooks that the running event loop has set for its thread."""
    loops_first, loops_finalizer = sys.get_asyncgen_hooks()
    if loops_first is None or loops_finalizer is None or loops_first.__module__ == __name__:
        return

    def first_iteration(generator: Any) -> None:
        key = id(generator)
        if (body := current_body.get()) is None:
            _owners.pop(key, None)
            loops_first(generator)
        else:
            _owners[key], body.generators[key] = body, (weakref.ref(generator), copy_context())

    def finalize(generator: Any) -> None:
        body = _owners.pop(id(generator), None)
        if body is None or body is current_body.get():
            loops_finalizer(generator)
        elif (entry := body.generators.get(id(generator))) is not None:
            body.generators[id(generator)] = (lambda: generator), entry[1]

    sys.set_asyncgen_hooks(first_iteration, finalize)


def take_unfinished(body: AsyncBody) -> Iterator[tuple[Any, Context]]:
    """Yields the body's generators that are still open, each with the context that it began in."""
    taken, body.generators = body.generators, {}
    for key, (reference, context) in taken.items():
        if _owners.get(key) is body:
            del _owners[key]
        if (generator := reference()) is not None and generator.ag_frame is not None:
            yield generator, context
