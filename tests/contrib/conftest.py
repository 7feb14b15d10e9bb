import pytest
from django.db import connection


@pytest.fixture
def empty_database(transactional_db):
    """The settings of a new database, for a project of the test's own."""
    given = connection.settings_dict
    name = f"{given['NAME']}_empty"
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE DATABASE {name}")
    yield {key: given[key] for key in ("HOST", "PORT", "USER", "PASSWORD")} | {"NAME": name}
    with connection.cursor() as cursor:
        cursor.execute(f"DROP DATABASE {name} WITH (FORCE)")
