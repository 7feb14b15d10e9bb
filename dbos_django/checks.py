"""Registers Django system checks that find mistakes in the settings before they can lose work."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.core import checks
from django.core.checks import CheckMessage, Error
from django.db import connections, router
from django.utils.module_loading import import_string

from .conf import KEYS, SCHEMA_NAME_RULE, config, is_schema_name
from .engine import definitions
from .errors import SerializationError
from .serialization.formats import custom_serializer


def _text_or_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and bool(value))


#: For each key of the ``DBOS`` setting, a test of its value and the words for what it must be.
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "DATABASE": (lambda v: isinstance(v, str) and v in connections, "an alias in DATABASES"),
    "LISTEN_DATABASE": (
        lambda v: v is None or (isinstance(v, str) and v in connections),
        "an alias in DATABASES",
    ),
    "APP_VERSION": (_text_or_none, "a string or None"),
    "APP_NAME": (_text_or_none, "a string or None"),
    "LEASE_SECONDS": (lambda v: type(v) in (int, float) and 1 <= v <= 86400, "1 to 86400 seconds"),
    "RETENTION": (
        lambda v: v is None or (isinstance(v, timedelta) and v >= timedelta(0)),
        "a timedelta or None",
    ),
    "MAX_PAYLOAD_BYTES": (lambda v: type(v) is int and 1024 <= v <= 2**27, "1 KiB to 128 MiB"),
    "SERIALIZER": (_text_or_none, "the dotted path of a class, or None"),
    "CONTEXT": (
        lambda v: isinstance(v, list | tuple) and all(isinstance(path, str) for path in v),
        "a list of dotted paths",
    ),
    "SITE_URL": (
        lambda v: v is None or (isinstance(v, str) and v.startswith(("http://", "https://"))),
        'an address such as "https://example.com", or None',
    ),
    "RUNSERVER_WORKER": (lambda v: isinstance(v, bool), "True or False"),
    "INTEROP_SCHEMA": (is_schema_name, SCHEMA_NAME_RULE),
}


@checks.register("dbos")
def check_settings(**kwargs: Any) -> list[CheckMessage]:
    # The other checks read the setting, so they run only if its keys and values are valid.
    return list(_check_keys()) or [*_check_classes(), *_check_databases(), *_check_queues()]


@checks.register("dbos", checks.Tags.database)
def check_encoding(databases: Sequence[str] | None = None, **kwargs: Any) -> list[CheckMessage]:
    """Requires UTF-8, since a checkpoint that the database cannot encode could never be saved."""
    if any(_check_keys()) or (alias := config().database) not in (databases or ()):
        return []
    if connections[alias].vendor != "postgresql":
        return []
    with connections[alias].cursor() as cursor:
        cursor.execute("SHOW server_encoding")
        (encoding,) = cursor.fetchone()
    if encoding == "UTF8":
        return []
    return [
        Error(
            f"The database {alias!r} has the encoding {encoding}, which cannot hold all text.",
            hint="Create it with ENCODING 'UTF8'.",
            id="dbos_django.E007",
        )
    ]


def _check_keys() -> Iterator[CheckMessage]:
    given = getattr(settings, "DBOS", {})
    if not isinstance(given, dict):
        yield Error("DBOS must be a dict.", hint="Write DBOS = {...}.", id="dbos_django.E001")
        return
    for key, value in given.items():
        if key not in _RULES:
            near = difflib.get_close_matches(str(key).upper(), KEYS, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"The keys are {', '.join(KEYS)}."
            yield Error(f"DBOS has no key {key!r}.", hint=hint, id="dbos_django.E001")
        elif not _RULES[key][0](value):
            hint = f"It must be {_RULES[key][1]}."
            yield Error(f"DBOS[{key!r}] is {value!r}.", hint=hint, id="dbos_django.E002")


def _check_classes() -> Iterator[CheckMessage]:
    for path in config().context:
        try:
            hook = import_string(path)
        except ImportError as error:
            problem = f"cannot be imported: {error}"
        else:
            if hasattr(hook, "capture") and hasattr(hook, "restore"):
                continue
            problem = "lacks a method"
        hint = "Name a class with the methods capture and restore."
        yield Error(f"DBOS['CONTEXT']: {path} {problem}.", hint=hint, id="dbos_django.E003")
    if serializer := config().serializer:
        try:
            custom_serializer(serializer)
        except SerializationError as error:
            hint = "Name a class that has a name of its own, and the methods encode and decode."
            yield Error(str(error), hint=hint, id="dbos_django.E003")


def _check_databases() -> Iterator[CheckMessage]:
    alias = config().database
    for used in dict.fromkeys([alias, config().listen_database or alias]):
        connection = connections[used]
        if connection.vendor != "postgresql":
            yield Error(
                f"Workflows need PostgreSQL, and the database {used!r} is "
                f"{connection.display_name}.",
                hint="Set its ENGINE to django.db.backends.postgresql, or point "
                "DBOS['DATABASE'] at an alias that is.",
                id="dbos_django.E004",
            )
        elif used == alias and not connection.settings_dict["AUTOCOMMIT"]:
            yield Error(
                f"The database {used!r} has AUTOCOMMIT off, so nothing would commit checkpoints.",
                hint="Remove AUTOCOMMIT from its settings, and use atomic() for transactions.",
                id="dbos_django.E005",
            )
    if not router.allow_migrate(alias, "dbos_django"):
        # Django would record the migration as applied, so no later `migrate` would create the
        # tables.
        yield Error(
            f"A database router keeps the workflow tables out of {alias!r}.",
            hint=f"Have its allow_migrate() return True for the app 'dbos_django' on {alias!r}.",
            id="dbos_django.E006",
        )
    if alias != "default":
        yield checks.Warning(
            f"Workflows are stored in {alias!r}, so starts, sends and @transaction steps are not "
            "atomic with the data in 'default'.",
            hint="Start workflows in transaction.on_commit(), or silence this check if the data "
            f"that they work on is in {alias!r} too.",
            id="dbos_django.W001",
        )


def _check_queues() -> Iterator[CheckMessage]:
    for name, definition in definitions.workflows.items():
        queue = definition.queue
        near = difflib.get_close_matches(queue or "", definitions.queues, n=1, cutoff=0.8)
        if near and queue not in definitions.queues:
            yield checks.Warning(
                f"The {'step' if definition.step else 'workflow'} {name} names the queue "
                f"{queue!r}, which the code does not declare.",
                hint=f"Did you mean {near[0]!r}? If not, declare it with dbos.Queue({queue!r}).",
                id="dbos_django.W002",
            )
