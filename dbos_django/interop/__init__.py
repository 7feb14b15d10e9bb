"""Works together with real DBOS applications, in both directions.

As an installed app, this adds a ``dbos`` schema, through which stock DBOS clients use our
workflows. ``remote()`` goes the other way, and works whether or not the app is installed.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .handles import RemoteHandle
    from .workflows import RemoteWorkflow, remote

__all__ = ["RemoteHandle", "RemoteWorkflow", "remote"]

_MODULES = {"RemoteHandle": "handles", "RemoteWorkflow": "workflows", "remote": "workflows"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Django imports this package before models can be defined, so its names are loaded late.
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
