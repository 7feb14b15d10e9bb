"""Database set-ups for real workers."""

from django.db import connection, connections


def sql(text, params=None, using="default"):
    """Returns the first value of the first row, if there is one."""
    with connections[using].cursor() as cursor:
        cursor.execute(text, params)
        return (cursor.fetchone() or [None])[0] if cursor.description else None


def database(**changes):
    """Returns a ``prepare`` that changes the worker's ``DATABASES["default"]``."""

    def prepare():
        connection.close()
        options = connection.settings_dict["OPTIONS"] | changes.get("OPTIONS", {})
        connections.settings["default"] = connection.settings_dict | changes | {"OPTIONS": options}
        del connections["default"]

    return prepare


def django_pool(size):

    return database(OPTIONS={"pool": {"min_size": 1, "max_size": size}})
