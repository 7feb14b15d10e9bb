"""What the engine's models share."""

from typing import Any, TypeVar

from django.db import connections, models

from ..conf import config

M = TypeVar("M", bound=models.Model)

#: The engine's one clock, in epoch milliseconds.
NOW = models.Func(function="dbos_now", output_field=models.BigIntegerField())
#: First-in order, which a clock cannot give to rows written in the same millisecond.
NEXT_POSITION = models.Func(
    models.Value("dbos_position"), function="nextval", output_field=models.BigIntegerField()
)
RANDOM_UUID = models.Func(function="gen_random_uuid", output_field=models.UUIDField())


class EngineManager(models.Manager[M]):
    """Reads the engine's database whatever the routers say, since a replica would lag."""

    def get_queryset(self) -> models.QuerySet[M]:
        return super().get_queryset().using(self._db or config().database)


def keep_order(instance: Any, raw: bool, using: str, **kwargs: Any) -> None:
    """After ``loaddata``, new rows must come behind the loaded ones. Django resets only its own."""
    if raw and isinstance(instance.position, int):
        with connections[using].cursor() as cursor:
            cursor.execute(
                "SELECT setval('dbos_position', greatest(%s, nextval('dbos_position')))",
                [instance.position],
            )


def id_field(**options: Any) -> "models.TextField[str, str]":
    """A workflow id. The C collation compares fastest, and lets its index serve prefixes."""
    return models.TextField(db_collation="C", **options)


def workflow_relation(related_name: str, column: str = "workflow_uuid") -> Any:
    """A relation over an existing column, which so keeps DBOS's name as its field name."""
    return models.ForeignObject(
        "dbos_django.WorkflowStatus",
        on_delete=models.DO_NOTHING,
        from_fields=[column],
        to_fields=["workflow_uuid"],
        related_name=related_name,
        serialize=False,
    )
