"""Stores titles: as plain text, or through the project's ``SERIALIZER`` if it has one."""

import re
from typing import TYPE_CHECKING, Any

from django.db import models
from django.utils.text import Truncator
from django.utils.translation import gettext as _

from ..conf import config
from ..errors import SerializationError
from ..serialization import clean_text
from ..serialization.formats import unwrap, wrap

MAX_LENGTH = 255
#: An encoded title is this mark, the serializer's name, the mark and the text.
_MARK = "\x01"

if TYPE_CHECKING:
    _TextField = models.TextField[str, str]
else:
    _TextField = models.TextField


def one_line(text: str) -> str:
    """Returns text that fits a mail's header: short, and free of control characters."""
    words = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text[: 20 * MAX_LENGTH]).split()
    return str(Truncator(clean_text(" ".join(words))).chars(MAX_LENGTH, truncate="…"))


def encode(title: str) -> str:
    if (serializer := config().serializer) is None:
        return title
    text, format = wrap(title, serializer)
    return f"{_MARK}{format}{_MARK}{text}"


class TitleField(_TextField):
    """A text field whose stored value may be encoded."""

    def from_db_value(self, value: str | None, expression: Any, connection: Any) -> str | None:
        if value is None or not value.startswith(_MARK):
            return value
        format, text = value[1:].split(_MARK, 1)
        try:
            return unwrap(text, format).text
        except SerializationError:
            return _("(a title that cannot be read)")

    def get_db_prep_save(self, value: Any, connection: Any) -> Any:
        return super().get_db_prep_save(
            encode(value) if isinstance(value, str) else value, connection
        )
