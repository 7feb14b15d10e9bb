"""Defines what ``redact()`` returns. The models name it, and may not import the features."""

from typing import NamedTuple


class Redaction(NamedTuple):
    """What one call of ``redact()`` has done."""

    #: How many workflows it has redacted, including those that had been redacted before.
    redacted: int
    #: The ids of those that it left alone, because they are live or a live workflow needs them.
    skipped: list[str]
