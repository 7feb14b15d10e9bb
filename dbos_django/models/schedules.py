"""Schedules, and how far each has got."""

from collections.abc import Iterable
from datetime import datetime
from itertools import islice
from typing import Self

from django.db import models
from django.db.models import Q

from ..arguments import subject_keys
from ..conf import config
from ..cron import Cron
from .base import NOW, EngineManager


class ScheduleQuerySet(models.QuerySet["Schedule"]):
    def about(self, subject: models.Model | Iterable[models.Model]) -> Self:
        """The schedules that start workflows with this subject, or with any of these."""
        matches = [Q(options__contains={"subject": [key]}) for key in subject_keys(subject)]
        return self.filter(Q(*matches, _connector=Q.OR)) if matches else self.none()

    def of_this_app(self) -> Self:
        """The rows of ``DBOS["APP_NAME"]`` and the unnamed ones; all rows if it is unset."""
        if (name := config().app_name) is None:
            return self
        return self.filter(Q(application_name=name) | Q(application_name=None))


ScheduleManager = EngineManager.from_queryset(ScheduleQuerySet)


class Schedule(models.Model):
    """One schedule. Times are epoch milliseconds on the database's clock."""

    name = models.TextField(primary_key=True, db_collation="C")
    workflow_name = models.TextField()
    cron = models.TextField()
    timezone = models.TextField()
    catch_up = models.TextField()
    overlap = models.TextField()
    # What the workflow's using() was given: the queue, the priority and so on.
    options = models.JSONField(default=dict)
    # The arguments that follow the tick, and the context of whoever gave them.
    inputs = models.TextField(null=True)
    serialization = models.TextField(null=True)
    context = models.TextField(null=True)
    application_name = models.TextField(null=True)

    # A digest of its declaration in the code. Null for a schedule made at run time.
    declaration = models.TextField(null=True)
    # The workers whose code has that very declaration. It stands while one of them lives.
    declared_by = models.JSONField(default=list)
    # When a worker found that none of those is left, and that its own code has no successor.
    removed_at = models.BigIntegerField(null=True)
    paused = models.BooleanField(default=False)

    # The first tick not yet dealt with. It moves in the transaction that starts the workflow.
    next_tick_at = models.BigIntegerField(null=True)
    last_tick_at = models.BigIntegerField(null=True)
    # Why that tick could not be started, and when it is tried again.
    problem = models.TextField(null=True)
    retry_at = models.BigIntegerField(null=True)
    created_at = models.BigIntegerField(db_default=NOW)

    objects = ScheduleManager()

    class Meta:
        db_table = "dbos_schedules"
        base_manager_name = "objects"
        default_permissions = ("view",)
        permissions = [
            ("pause_schedule", "Can pause and resume schedules"),
            ("trigger_schedule", "Can run schedules now"),
            ("backfill_schedule", "Can backfill schedules"),
        ]
        indexes = [
            models.Index(
                fields=["next_tick_at"],
                condition=Q(paused=False, removed_at=None),
                name="dbos_ticks",
            ),
            models.Index(
                fields=["name"], condition=Q(declaration__isnull=False), name="dbos_declared"
            ),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def declared(self) -> bool:
        return self.declaration is not None

    @property
    def active(self) -> bool:
        return not self.paused and self.removed_at is None

    @property
    def ticks(self) -> Cron:
        return Cron(self.cron, self.timezone)

    def next_runs(self, count: int = 5) -> list[datetime]:
        """In its own zone. Empty unless it is active; in the past if no worker is firing it."""
        if not self.active or self.next_tick_at is None:
            return []
        ticks = self.ticks
        return [ticks.local(tick) for tick in islice(ticks.after(self.next_tick_at - 1), count)]
