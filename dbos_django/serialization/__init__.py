"""This package converts values and exceptions to text for the database, and back.

The text is JSON, with a tag on each value that JSON has no type for. Nothing is unpickled, and
stored text can cause an import only if this project has signed the module's name (``imports``).

- For values, start with ``values``. It uses ``plain`` for ordinary JSON, and otherwise ``encoder``
  and ``decoder``, with ``scalars``, ``library``, ``sets`` and ``classes``.
- For model instances, ``references`` stores a reference, and ``instances`` loads its row.
- For exceptions, ``capture`` stores and ``rebuild`` loads, with ``tracebacks`` and ``http``.
- ``formats`` names the formats and applies a project's custom serializer.
- ``refusal`` explains why a value cannot be stored, ``rendering`` displays stored text, and
  ``text`` has helpers for strings.
"""

from .capture import dump_error
from .classes import register_type
from .formats import PORTABLE, TAGGED, Payload, Serializer
from .plain import plain_json
from .rebuild import ErrorRecord, describe_error, load_error
from .rendering import preview
from .text import clean_text
from .values import dump, dump_arguments, load, load_arguments, round_trip

__all__ = [
    "PORTABLE",
    "TAGGED",
    "ErrorRecord",
    "Payload",
    "Serializer",
    "clean_text",
    "describe_error",
    "dump",
    "dump_arguments",
    "dump_error",
    "load",
    "load_arguments",
    "load_error",
    "plain_json",
    "preview",
    "register_type",
    "round_trip",
]
