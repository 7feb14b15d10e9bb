"""Durable agents for Pydantic AI. It needs the extra ``pydantic-ai``. See docs/agents.md.

- ``durability`` has the capability, and ``steps`` turns its operations into steps.
- ``threads`` decides where an agent's sync functions run.
- ``private_parts`` has all that depends on private parts of Pydantic AI.
- ``external_events`` lets a run wait for an answer, such as an approval.
- ``history`` keeps a long conversation's messages.
"""

from .durability import DjangoDurability
from .external_events import afail, aresolve, fail, resolve
from .history import History
from .steps import StepOptions

__all__ = ["DjangoDurability", "History", "StepOptions", "afail", "aresolve", "fail", "resolve"]
