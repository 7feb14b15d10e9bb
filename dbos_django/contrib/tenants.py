"""Runs each workflow in the django-tenants schema in which it was started.

Put ``dbos_django`` in ``SHARED_APPS`` only, and name the hook in the settings::

    DBOS = {"CONTEXT": ["dbos_django.contrib.tenants.Schema"]}
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connections
from django_tenants.utils import get_tenant_database_alias


class Schema:
    """The ``CONTEXT`` hook that carries the current schema.

    As under ``schema_context()``, ``connection.tenant`` has only the schema's name. It is not a row
    of the tenant model, because loading one would cost a query for each step.
    """

    def capture(self) -> str:
        # The public schema is stored too. Restoring it undoes a step's own change of schema.
        return str(_connection().schema_name)

    @contextmanager
    def restore(self, value: str) -> Iterator[None]:
        connection = _connection()
        previous = connection.tenant, connection.include_public_schema
        connection.set_schema(value)
        try:
            yield
        finally:
            connection.set_tenant(*previous)


def _connection() -> Any:
    return connections[get_tenant_database_alias()]
