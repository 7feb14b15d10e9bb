"""Defines ``Answer``, which is what ``assign`` returns."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ..serialization.classes import stored_in


@stored_in("dbos_django.inbox")
@dataclass(frozen=True)
class Answer:
    """An answer is a valid form's cleaned data, with who has sent it and when."""

    #: A queryset has become a list of instances, and an uploaded file an ``Upload``.
    data: dict[str, Any]
    #: An instance of the user model. In a body, like every instance, it is a reference.
    user: Any
    answered_at: datetime
