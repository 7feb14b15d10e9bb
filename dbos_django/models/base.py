"""Provides the manager, the fields and the database defaults that the models share."""

from typing import Any, TypeVar

from django.db import connections, models
from django.db.models.lookups import In
from django.db.models.signals import class_prepared
from django.dispatch import receiver

from ..conf import config

M = TypeVar("M", bound=models.Model)

#: The database's current time, in milliseconds since the epoch.
NOW = models.Func(function="dbos_now", output_field=models.BigIntegerField())
#: The next number of a sequence. It orders rows by arrival, even within one millisecond.
NEXT_POSITION = models.Func(
    models.Value("dbos_position"), function="nextval", output_field=models.BigIntegerField()
)
RANDOM_UUID = models.Func(function="gen_random_uuid", output_field=models.UUIDField())


class EngineManager(models.Manager[M]):
    """A manager that always uses the engine's database, because a router's replica could lag."""

    def get_queryset(self) -> models.QuerySet[M]:
        return super().get_queryset().using(self._db or config().database)

    def using(self, alias: str | None) -> models.QuerySet[M]:
        """Another kind of database has none of these tables, and ``dumpdata`` asks it anyway."""
        rows = self.get_queryset().using(alias)
        is_other = alias is not None and alias != config().database
        return rows.none() if is_other and connections[rows.db].vendor != "postgresql" else rows


def belongs_to_this_app(column: str = "application_name") -> models.Q:
    """Matches the rows of ``DBOS["APP_NAME"]`` or of no app. If that is unset, it matches all."""
    name = config().app_name
    return models.Q() if name is None else models.Q((column, name)) | models.Q((column, None))


def keep_order(instance: Any, raw: bool, using: str, **kwargs: Any) -> None:
    """Advances the position sequence past a row that ``loaddata`` has loaded.

    New rows must sort after the loaded ones, and Django resets only the sequences of primary keys.
    """
    if raw and isinstance(instance.position, int):
        with connections[using].cursor() as cursor:
            cursor.execute(
                "SELECT setval('dbos_position', greatest(%s, nextval('dbos_position')))",
                [instance.position],
            )


class ManyTexts(In):
    """The ``__in`` lookup of our text columns, which sends a long list as one array.

    With ``server_side_binding``, Postgres takes at most 65,535 parameters in a query.
    """

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        values = self.rhs if isinstance(self.rhs, list) else []
        if len(values) <= 1000 or not all(isinstance(value, str | None) for value in values):
            return super().as_sql(compiler, connection)
        column, parameters = self.process_lhs(compiler, connection)
        texts = [value for value in values if value is not None]
        return f"{column} = ANY(%s::text[])", (*parameters, texts)


@receiver(class_prepared)
def _use_many_texts(sender: type[models.Model], **kwargs: Any) -> None:
    if sender.__module__.startswith(f"{__package__}."):
        for field in sender._meta.local_fields:
            if isinstance(field, models.TextField):
                field.register_lookup(ManyTexts)


@receiver(class_prepared)
def _keep_to_postgres(sender: type[models.Model], **kwargs: Any) -> None:
    """Tells Django that a project's other kinds of database have no table for any of our models.

    Its test runner would otherwise read them there for ``serialized_rollback``, and so would
    ``dumpdata --all``, which uses the base manager.
    """
    if sender.__module__.startswith("dbos_django."):
        sender._meta.required_db_vendor = "postgresql"
        sender._meta.base_manager_name = "objects"


def id_field(**options: Any) -> "models.TextField[str, str]":
    """Returns a field for a workflow id.

    The C collation is the fastest to compare, and lets the index serve searches by prefix.
    """
    return models.TextField(db_collation="C", **options)


def workflow_relation(related_name: str, column: str = "workflow_uuid") -> Any:
    """Returns a relation to ``WorkflowStatus`` over a column that already has its own field.

    Unlike with a ``ForeignKey``, that field keeps the name that the column has in DBOS.
    """
    return models.ForeignObject(
        "dbos_django.WorkflowStatus",
        on_delete=models.DO_NOTHING,
        from_fields=[column],
        to_fields=["workflow_uuid"],
        related_name=related_name,
        serialize=False,
    )
