"""Names the formats of stored text, and applies a project's custom serializer on top of them."""

from functools import cache
from typing import NamedTuple, Protocol, runtime_checkable

from django.utils.module_loading import import_string

from .. import conf
from ..errors import CodeChanged, SerializationError, WorkflowRedacted
from .text import is_clean, shorten, text_of

# Plain JSON, which any DBOS client can read; JSON with our tags; and DBOS's pickles, which we
# refuse.
PORTABLE = "portable_json"
TAGGED = "django_json"
PICKLE = "py_pickle"

# The key that marks a tagged value. A dict that has this key itself is always stored tagged, so
# whatever we write as PORTABLE means the same when it is read as TAGGED.
TAG = "__dbos__"

# The format and the text that ``redact()`` leaves in the place of a value, and what people see.
REDACTED = "redacted"
REDACTED_TEXT = f'{{"{TAG}":"{REDACTED}"}}'
REDACTED_WORD = "(redacted)"

# A trigger adds this prefix to the format of a workflow whose context is encoded, so that older
# workers, which cannot decode contexts, do not run it. See migration 0003.
ENCODED_CONTEXT = "encoded_context:"

# One level of a value takes up to two levels of JSON, and orjson can write 255.
MAX_DEPTH = 100


class Payload(NamedTuple):
    """A serialized value: its text, and the name of the format that it is in."""

    text: str
    format: str


@runtime_checkable
class Serializer(Protocol):
    """The interface of a custom serializer, which encrypts or compresses the text, for example."""

    name: str

    def encode(self, text: str) -> str: ...

    def decode(self, text: str) -> str: ...


@cache
def custom_serializer(path: str) -> Serializer:
    """Loads and validates ``DBOS["SERIALIZER"]``, which may name a class or an instance."""
    try:
        found = import_string(path)
        serializer = found() if isinstance(found, type) else found
    except Exception as exc:
        raise SerializationError(f"Cannot load DBOS['SERIALIZER'], {path!r}: {exc}") from exc
    if not isinstance(serializer, Serializer):
        raise SerializationError(f"The serializer {path} needs name, encode() and decode().")
    name = serializer.name
    taken = "", PORTABLE, TAGGED, PICKLE, REDACTED
    if not isinstance(name, str) or name in taken or not is_clean(name):
        raise SerializationError(f"The serializer {path} needs a name of its own, not {name!r}.")
    return serializer


def wrap(text: str, path: str) -> Payload:
    """Passes text through the custom serializer at ``path``."""
    serializer = custom_serializer(path)
    try:
        stored = serializer.encode(text)
    except Exception as exc:
        raise SerializationError(f"{path}.encode() failed: {explain(exc)}") from exc
    if not isinstance(stored, str) or not is_clean(stored):
        raise SerializationError(
            f"{path}.encode() must return a str without NUL or lone surrogates. "
            "Use base64 for binary data."
        )
    return Payload(stored, serializer.name)


def unwrap(text: str, format: str | None) -> Payload:
    """Undoes the custom serializer, if one was used. Text with no format is read as plain JSON."""
    format = format and format.removeprefix(ENCODED_CONTEXT)
    if format is None or format in (PORTABLE, TAGGED):
        return Payload(text, format or PORTABLE)
    if format == REDACTED:
        raise WorkflowRedacted("The stored value has been redacted.")
    if format == PICKLE:
        raise SerializationError(
            f"The stored value is a pickle ({PICKLE}), which is never loaded. "
            "Give the DBOS client that wrote it serializer=DBOSPortableJSONSerializer()."
        )
    path = conf.config().serializer
    if path is None or custom_serializer(path).name != format:
        raise CodeChanged(
            f"The stored value has the unknown format {shorten(format, 100)!r}. "
            "Set DBOS['SERIALIZER'] to the serializer of that name."
        )
    try:
        decoded = custom_serializer(path).decode(text)
    except Exception as exc:
        raise CodeChanged(f"{path}.decode() failed: {explain(exc)}") from exc
    if not isinstance(decoded, str):
        raise SerializationError(f"{path}.decode() must return a str.")
    return Payload(decoded, TAGGED)


def explain(exc: BaseException) -> str:
    """Returns an exception's type and a shortened message, for use in another message."""
    return f"{type(exc).__name__}: {shorten(text_of(exc), 300)}"


def size_of(text: str) -> int:
    """Returns the text's size in bytes."""
    return len(text) if text.isascii() else len(text.encode())
