"""Defines the inbox's tables, and ``for_user``.

The migration gives each table a foreign key to its workflow, which acts in the database. So any
way of deleting a workflow also deletes its assignments, in the same transaction.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

from asgiref.sync import sync_to_async
from django.db import models
from django.db.models import Q, Value
from django.forms import BaseForm
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from .. import serialization
from ..arguments import subject_keys
from ..models.base import NOW, EngineManager, belongs_to_this_app, id_field, workflow_relation
from . import answering, forms, people, rows
from .people import To
from .rows import State
from .titles import TitleField


class _IsAwaited(models.Func):
    """The condition ``rows.is_awaited``, for the ORM."""

    output_field = models.BooleanField()

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
        columns = [compiler.compile(column)[0] for column in self.get_source_expressions()]
        return rows.is_awaited(*columns), ()


_IS_OVERDUE = Q(due_at__isnull=False, due_at__lte=NOW)
_IS_OPEN = Q(_IsAwaited("workflow_uuid", "function_id"), ~_IS_OVERDUE, state=State.OPEN.value)


class AssignmentQuerySet(models.QuerySet["Assignment"]):
    """A queryset of assignments."""

    def _of_this_site(self) -> Self:
        is_ours = belongs_to_this_app("workflow__application_name")
        return self.filter(is_ours, tenant=people.current_tenant())

    def visible(self) -> Self:
        """Returns those of this tenant and this ``APP_NAME``. Each knows whether it is open."""
        flag = models.BooleanField()
        return self._of_this_site().annotate(
            is_open=models.ExpressionWrapper(_IS_OPEN, flag),
            is_overdue=models.ExpressionWrapper(_IS_OVERDUE, flag),
        )

    def open(self) -> Self:
        """Returns those of ``visible()`` that can be answered at this moment."""
        return (
            self._of_this_site()
            .filter(_IS_OPEN)
            .annotate(is_open=Value(True), is_overdue=Value(False))
        )

    def assigned_to(self, keys: list[str]) -> Self:
        return self.filter(assignees__has_any_keys=keys) if keys else self.none()

    def about(self, subject: models.Model | Iterable[models.Model]) -> Self:
        """Returns those whose workflow has this subject, or any of these."""
        return self.filter(workflow__subjects__has_any_keys=list(subject_keys(subject)))


AssignmentManager = EngineManager.from_queryset(AssignmentQuerySet)


class Assignment(models.Model):
    """A form that a workflow has given to people. Once closed, it is the record of who answered.

    Times are milliseconds since the epoch, on the database's clock.
    """

    id = models.UUIDField(primary_key=True)
    workflow_uuid = id_field()
    workflow = workflow_relation("assignments")
    # The step id of its call. A rewind, a retry or continue_as_new can reach that id again.
    function_id = models.IntegerField()
    is_latest = models.BooleanField()
    tenant = models.TextField()
    # A ``rows.State``. Use ``is_open`` or ``open()`` to find out whether it can be answered.
    state = models.TextField()

    title = TitleField()
    # The form's class. Its arguments and the description are serialized in ``details``.
    form = models.TextField()
    details = models.TextField()
    details_format = models.TextField()

    # The keys of users and groups. See ``people``.
    assignees = models.JSONField()
    # For each reassignment: when it was made, by whom, and from which keys.
    reassignments = models.JSONField()
    sends_mail = models.BooleanField()

    created_at = models.BigIntegerField()
    due_at = models.BigIntegerField(null=True)
    remind_every_ms = models.BigIntegerField(null=True)
    remind_at = models.BigIntegerField(null=True)

    # The serialized ``Answer``, and the key of its user.
    answer = models.TextField(null=True)
    answer_format = models.TextField(null=True)
    answered_by = models.TextField(null=True)
    answered_at = models.BigIntegerField(null=True)

    objects = AssignmentManager()

    class Meta:
        db_table = "dbos_inbox_assignments"
        verbose_name = gettext_lazy("assignment")
        verbose_name_plural = gettext_lazy("assignments")
        base_manager_name = "objects"
        ordering = ["created_at", "workflow_uuid", "function_id"]
        default_permissions = ()
        permissions = [("reassign_assignment", "Can list and reassign everybody's assignments")]
        indexes = [
            models.Index(fields=["workflow_uuid", "function_id"], name="dbos_inbox_of_call"),
            models.Index(fields=["created_at"], condition=Q(state="open"), name="dbos_inbox_open"),
        ]

    def __str__(self) -> str:
        return self.title

    # ``visible()`` fills in these two. For an instance from any other query, they make their own.

    @cached_property
    def is_open(self) -> bool:
        """Whether it could be answered when it was read."""
        return Assignment.objects.open().filter(pk=self.pk).exists()

    @cached_property
    def is_overdue(self) -> bool:
        return Assignment.objects.filter(_IS_OVERDUE, pk=self.pk).exists()

    @property
    def description(self) -> str:
        return str(serialization.load(self.details, self.details_format)["description"])

    @property
    def form_kwargs(self) -> dict[str, Any]:
        return dict(serialization.load(self.details, self.details_format)["form_kwargs"])

    def is_for(self, user: Any) -> bool:
        """Returns whether an active user is an assignee, in person or through a group."""
        return not set(people.keys_of(user)).isdisjoint(self.assignees)

    def outcome(self, names: Mapping[str, str] | None = None) -> str:
        """Says in a sentence how it was closed. It is empty while the assignment is open."""
        if (key := self.answered_by) is not None:
            return _("%(name)s has already answered this.") % {
                "name": (names or people.names([key]))[key]
            }
        if self.state == State.TIMED_OUT or (self.state == State.OPEN and self.is_overdue):
            return _("The time to answer this has run out.")
        return "" if self.is_open else _("This is no longer needed.")

    def get_form(self, user: Any) -> BaseForm:
        """Returns the unbound form, for showing it to an assignee."""
        return forms.build(self.form, self.form_kwargs, user)

    def submit(self, user: Any, data: Mapping[str, Any], files: Any = None) -> BaseForm:
        """Answers as this user, and returns the bound form. If it is valid, the answer counts.

        Being too late is one of the form's errors. For a user who is not an active assignee, this
        raises ``PermissionDenied``.
        """
        return answering.submit(self, user, data, files)

    def reassign(self, to: To, by: Any = None) -> None:
        """Replaces the assignees, or raises ``WrongState`` if it is closed. ``by`` is recorded."""
        self.assignees = answering.reassign(self, to, by)

    submit.alters_data = reassign.alters_data = True  # type: ignore[attr-defined]

    async def aget_form(self, user: Any) -> BaseForm:
        return await sync_to_async(self.get_form)(user)

    async def asubmit(self, user: Any, data: Mapping[str, Any], files: Any = None) -> BaseForm:
        return await sync_to_async(self.submit)(user, data, files)

    async def areassign(self, to: To, by: Any = None) -> None:
        await sync_to_async(self.reassign)(to, by)


class Folder(models.Model):
    """A workflow's hold on the files of an answer. A fork gets its own. See ``uploads``."""

    id = models.BigAutoField(primary_key=True)
    assignment_id = models.UUIDField()
    # Deleting or redacting the workflow sets this to null. ``tidying`` then deletes the row.
    workflow_uuid = id_field(null=True)
    name = id_field()
    # The names under which the storage has saved the files.
    files = models.JSONField()

    objects = EngineManager["Folder"]()

    class Meta:
        db_table = "dbos_inbox_folders"
        default_permissions = ()
        indexes = [
            models.Index(fields=["workflow_uuid"], name="dbos_inbox_holders"),
            models.Index(fields=["name"], name="dbos_inbox_folder_names"),
        ]

    def __str__(self) -> str:
        return f"files of {self.assignment_id}"


def for_user(user: Any) -> AssignmentQuerySet:
    """Returns the open assignments that this user can answer, the oldest first."""
    found: AssignmentQuerySet = Assignment.objects.open()
    return found.assigned_to(people.keys_of(people.as_of_now(user)))


afor_user = sync_to_async(for_user)
