"""Names the lock that an ``exclusive`` workflow needs. See ``features/exclusive.py``."""

from typing import Any

from django.db import DEFAULT_DB_ALIAS
from django.db.models import Model

from .. import arguments
from ..errors import InvalidArgument
from ..serialization.references import database_of
from .definitions import WorkflowDefinition


def lock_key(definition: WorkflowDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Returns the key for a call's first argument. Proxies, parents and children have the same."""
    instance = definition.first_argument(args, kwargs)
    if not isinstance(instance, Model):
        raise InvalidArgument(
            f"{definition.name} is exclusive, so its first argument must be the model instance to "
            f"lock, not {arguments.shown(instance)}."
        )
    key, database = arguments.subject_key(instance), database_of(instance)
    key = key if database == DEFAULT_DB_ALIAS else f"{database}/{key}"
    return arguments.shortened(key, arguments.MAX_NAME_LENGTH)
