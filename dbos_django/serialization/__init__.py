"""Values and exceptions as text for the database, and back.

Nothing is unpickled. Stored text imports a module only if this project has signed its name.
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
