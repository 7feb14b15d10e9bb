"""The inbox: an optional app with which a workflow assigns a Django form to people.

``assigning`` is the body's side, and ``models`` and ``answering`` are the person's side. ``rows``
has the SQL, and explains when an assignment is open.

- ``people`` identifies assignees, ``forms`` stores and builds forms, and ``uploads`` keeps files.
- ``pages`` has what the ``admin`` and the ``views`` share, and ``mail`` sends the links to them.
- ``tidying`` has the chores, ``redaction`` removes payloads, and ``testing`` has test helpers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from django.apps import apps as _apps

from ..errors import SetupError
from ..status import INBOX_APP

if TYPE_CHECKING:
    from .answers import Answer
    from .assigning import aassign, assign
    from .models import Assignment, afor_user, for_user
    from .people import UnknownAssignee
    from .uploads import Upload

__all__ = [
    "Answer", "Assignment", "UnknownAssignee", "Upload", "aassign", "afor_user", "assign",
    "for_user",
]  # fmt: skip

_MODULES = {
    "Answer": "answers",
    "Assignment": "models",
    "UnknownAssignee": "people",
    "Upload": "uploads",
    "aassign": "assigning",
    "afor_user": "models",
    "assign": "assigning",
    "for_user": "models",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Django imports this package before models can be defined, so its names are loaded late.
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if not _apps.is_installed(INBOX_APP):
            raise SetupError(
                f"inbox.{name} needs {INBOX_APP!r} in INSTALLED_APPS. Add it, and run migrate."
            )
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
