"""Defines the table of schedules, which also records each one's next tick."""

from collections.abc import Iterable
from datetime import datetime
from itertools import islice
from typing import Self

from django.db import models
from django.db.models import Q
from django.utils.translation import gettext_lazy as _

from ..arguments import subject_keys
from ..cron import Cron, Timing
from ..errors import InvalidArgument
from .base import NOW, EngineManager, belongs_to_this_app


class ScheduleQuerySet(models.QuerySet["Schedule"]):
    """A queryset of schedules, with filters for a subject and for this application."""

    def about(self, subject: models.Model | Iterable[models.Model]) -> Self:
        """Returns the schedules that start workflows with this subject, or any of these."""
        matches = [
            Q(options__contains={option: [key]})
            for key in subject_keys(subject)
            for option in ("subject", "argument_subjects")
        ]
        return self.filter(Q(*matches, _connector=Q.OR)) if matches else self.none()

    def of_this_app(self) -> Self:
        """Returns the rows of ``DBOS["APP_NAME"]`` or of no app. If it is unset, returns all."""
        return self.filter(is_ours) if (is_ours := belongs_to_this_app()) else self


ScheduleManager = EngineManager.from_queryset(ScheduleQuerySet)


class Schedule(models.Model):
    """A schedule, which starts a workflow at each tick of a cron expression.

    Times are milliseconds since the epoch, on the database's clock.
    """

    name = models.TextField(primary_key=True, db_collation="C")
    workflow_name = models.TextField()
    # The timing that is in force, as ``Timing.columns`` writes it.
    cron = models.TextField()
    timezone = models.TextField()
    catch_up = models.TextField()
    overlap = models.TextField()
    # The options that were passed to the workflow's using(), such as the queue and the priority.
    options = models.JSONField(default=dict)
    # The workflow's arguments after the first, which is the time of the tick, and the context that
    # was captured with them.
    inputs = models.TextField(null=True)
    serialization = models.TextField(null=True)
    context = models.TextField(null=True)
    application_name = models.TextField(null=True)

    # A hash of its declaration in the code. Null for a schedule that was created at run time.
    declaration = models.TextField(null=True)
    # The workers whose code has exactly that declaration. It stays in force while any of them is
    # alive.
    declared_by = models.JSONField(default=list)
    # Set while a declared schedule's timing is overridden. See ``features/schedules/timings.py``.
    override = models.JSONField(null=True)
    # Set when a worker finds that none of those is alive, and its own code does not declare the
    # schedule.
    removed_at = models.BigIntegerField(null=True)
    paused = models.BooleanField(default=False)

    # The first tick that has not been handled. It is advanced in the transaction that starts the
    # workflow.
    next_tick_at = models.BigIntegerField(null=True)
    last_tick_at = models.BigIntegerField(null=True)
    # Why that tick's workflow could not be started, and when to try again.
    problem = models.TextField(null=True)
    retry_at = models.BigIntegerField(null=True)
    created_at = models.BigIntegerField(db_default=NOW)

    objects = ScheduleManager()

    class Meta:
        db_table = "dbos_schedules"
        verbose_name = _("schedule")
        verbose_name_plural = _("schedules")
        base_manager_name = "objects"
        default_permissions = ("view", "add", "change", "delete")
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
    def timing(self) -> Timing:
        return Timing.from_columns(self.cron, self.timezone)

    @property
    def ticks(self) -> Cron:
        try:
            return self.timing.ticks
        except InvalidArgument as error:
            # ``schedule_rows`` tells this from the error of an older worker by how it begins.
            raise InvalidArgument(f"The stored timing cannot be read. {error}") from None

    def next_runs(self, count: int = 5) -> list[datetime]:
        """Returns the next ticks, in the schedule's time zone, or none if it is not active.

        They can lie in the past if no worker is running the schedule.
        """
        if not self.active or self.next_tick_at is None:
            return []
        ticks = self.ticks
        return [ticks.local(tick) for tick in islice(ticks.after(self.next_tick_at - 1), count)]
