"""What people do to an assignment: answer it, and reassign it.

``Assignment``'s methods call these functions, and pass themselves as ``assignment``.
"""

import logging
from typing import Any

from django.core.exceptions import PermissionDenied
from django.forms import BaseForm
from django.utils.translation import gettext as _

from .. import arguments, serialization
from ..db import clock
from ..db.statements import Database, Statement
from ..db.transactions import Transaction
from ..errors import SerializationError, WrongState
from . import forms, people, rows, uploads
from .answers import Answer
from .people import To
from .rows import State

logger = logging.getLogger("dbos_django")

# This only keeps the workflow from being deleted. It holds up neither a cancel nor a worker.
_KEEP_WORKFLOW = Statement(
    "inbox_keep_workflow",
    "SELECT FROM dbos_workflow_status WHERE workflow_uuid = %(workflow)s::text FOR KEY SHARE",
)
_LOCK = Statement(
    "inbox_lock_by_id",
    "SELECT FROM dbos_inbox_assignments WHERE id = %(id)s::uuid FOR NO KEY UPDATE",
)
_FOLDER = Statement(
    "inbox_folder",
    """
    SELECT name FROM dbos_inbox_folders
    WHERE workflow_uuid = %(workflow)s::text AND assignment_id = %(id)s::uuid
    """,
)
_SET_FILES = Statement(
    "inbox_set_files",
    """
    UPDATE dbos_inbox_folders SET files = %(files)s::jsonb
    WHERE workflow_uuid = %(workflow)s::text AND assignment_id = %(id)s::uuid
    """,
)


def _read(assignment: Any) -> Any:
    """Returns the assignment as it is now, or None if it has been deleted."""
    return type(assignment).objects.visible().filter(pk=assignment.pk).first()


def _lock(db: Database, assignment: Any) -> Any:
    """Does the same as ``_read``, and keeps others from changing the assignment meanwhile."""
    db.run(_KEEP_WORKFLOW, workflow=assignment.workflow_uuid)
    db.run(_LOCK, id=str(assignment.pk))
    # A later statement than the lock's sees what the lock's previous holder has committed.
    return _read(assignment)


def _check_assignee(current: Any, user: Any) -> None:
    if user is None or (current is not None and not current.is_for(user)):
        raise PermissionDenied("Only an assignee can answer an assignment.")


def _refusal(current: Any) -> str | None:
    if current is None:
        return _("This is no longer needed.")
    return None if current.is_open else str(current.outcome())


def submit(assignment: Any, given_user: Any, data: Any, files: Any) -> BaseForm:
    """Validates the form and, if it is valid and in time, commits it as the answer."""
    user, current = people.as_of_now(given_user), _read(assignment)
    _check_assignee(current, user)
    source = current or assignment
    form = forms.build(source.form, source.form_kwargs, user, {} if data is None else data, files)

    def save(db: Database) -> str | None:
        current = _lock(db, assignment)
        _check_assignee(current, people.as_of_now(user))
        if (refusal := _refusal(current)) is None:
            _save_answer(db, current, user, form.cleaned_data)
        return refusal

    # Validation runs the project's code, and may be slow. So it comes before the lock.
    if (refusal := _refusal(current)) is None and form.is_valid():
        try:
            refusal = Transaction(save).commit()
        except SerializationError:
            logger.exception("The answer to the assignment %s cannot be stored.", assignment.pk)
            refusal = _("This answer cannot be stored. It may be too large.")
    if refusal is not None:
        form.add_error(None, refusal)
    return form


def _save_answer(db: Database, current: Any, user: Any, cleaned: dict[str, Any]) -> None:
    files: list[Any] = []
    now = clock.now(db)
    answer = Answer(uploads.storable(cleaned, files), user, arguments.from_epoch_ms(now))
    place = {"workflow": current.workflow_uuid, "id": str(current.pk)}
    if not (found := db.run(_FOLDER, **place)) and files:  # The form has added the field itself.
        db.run(rows.ADD_FOLDER, **place)
        found = db.run(_FOLDER, **place)
    folder = found[0][0] if found else ""
    if folder:
        uploads.clear(folder)  # An earlier answer's transaction may have rolled back.
    try:
        if files:
            uploads.save(folder, files)
            db.run(_SET_FILES, **place, files=[upload.storage_name for upload, _ in files])
        (text, format), _copy = serialization.round_trip(answer)
        type(current).objects.filter(pk=current.pk).update(
            state=State.ANSWERED,
            answer=text,
            answer_format=format,
            answered_by=people.user_key(user),
            answered_at=now,
        )
        rows.wake(db, [(current.workflow_uuid, current.function_id)])
    except Exception:
        if files:
            uploads.clear(folder, [upload.storage_name for upload, _ in files])
        raise


def reassign(assignment: Any, to: To, by: Any) -> list[str]:
    """Replaces the assignees, mails the new ones, and returns the keys of all of them."""
    keys = people.resolve(people.checked(to))

    def save(db: Database) -> None:
        current = _lock(db, assignment)
        if (refusal := _refusal(current)) is not None:
            raise WrongState(refusal)
        if set(keys) == set(current.assignees):
            return
        entry = {"at": clock.now(db), "by": by and people.user_key(by), "from": current.assignees}
        type(current).objects.filter(pk=current.pk).update(
            assignees=keys, reassignments=[*current.reassignments, entry]
        )
        if current.sends_mail and (new := [key for key in keys if key not in current.assignees]):
            rows.start_mail(db, str(current.pk), current.workflow_uuid, "assigned", new)

    Transaction(save).commit()
    return keys
