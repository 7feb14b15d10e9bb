"""The inbox's chores. What people see and can answer is right without them."""

from ..db.advisory_locks import LockSpace, lock_name
from ..db.statements import Database, Statement, among
from ..engine import definitions
from ..errors import CodeChanged
from ..features.chores import Chore
from ..status import Reason
from . import forms, rows, uploads
from .rows import State

_BATCH = 1000
_IS_UNWANTED = (
    f"a.state = '{State.OPEN}' AND NOT {rows.is_awaited('a.workflow_uuid', 'a.function_id')}"
)

_LOCK_UNWANTED = Statement(
    "inbox_lock_unwanted",
    f"""
    SELECT a.id::text FROM dbos_inbox_assignments a, LATERAL (
        SELECT FROM dbos_workflow_status WHERE workflow_uuid = a.workflow_uuid
        FOR SHARE SKIP LOCKED
    ) held
    WHERE {_IS_UNWANTED} LIMIT {_BATCH}
    """,
)
_SET_DORMANT = Statement(
    "inbox_set_dormant",
    f"""
    UPDATE dbos_inbox_assignments SET state = '{State.DORMANT}' WHERE id = ANY(ARRAY(
        SELECT id FROM dbos_inbox_assignments a
        WHERE id = ANY(ARRAY(SELECT json_array_elements_text(%(ids)s::json)::uuid))
            AND {_IS_UNWANTED}
        FOR NO KEY UPDATE SKIP LOCKED
    ))
    RETURNING true
    """,
)


def set_aside_unwanted(db: Database) -> bool:
    """Marks the assignments of stopped workflows as dormant, so that lists need not check them.

    The workflow is locked, and then checked again. So if it continues, its call looks at the
    assignment after this commit, and reopens it.
    """
    with db.transaction():
        ids = [id for (id,) in db.run(_LOCK_UNWANTED)]
        return bool(ids) and len(db.run(_SET_DORMANT, ids=ids)) == _BATCH


_TAKE_ORPHAN = Statement(
    "inbox_take_orphan",
    """
    DELETE FROM dbos_inbox_folders WHERE id = (
        SELECT id FROM dbos_inbox_folders WHERE workflow_uuid IS NULL
        ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED
    )
    RETURNING name, files::json
    """,
)
_OTHER_HOLD = Statement(
    "inbox_other_hold", "SELECT true FROM dbos_inbox_folders WHERE name = %(name)s::text LIMIT 1"
)


def delete_orphan_files(db: Database) -> bool:
    """Deletes the uploads that no workflow holds. If the storage fails, their record stays."""
    for _ in range(100):
        with db.transaction():
            if not (taken := db.run(_TAKE_ORPHAN)):
                return False
            [(name, files)] = taken
            # Of two workers that each take one of a folder's last two holds, the second must see
            # that the first has gone. So they take turns.
            lock_name(db, LockSpace.INBOX_FOLDER, name)
            if not db.run(_OTHER_HOLD, name=name):
                uploads.clear(name, files)
    return True


_FORMS = Statement(
    "inbox_forms", f"SELECT DISTINCT form FROM dbos_inbox_assignments WHERE state = '{State.OPEN}'"
)
_CALLS_WITH_FORMS = Statement(
    "inbox_calls_with_forms",
    f"""
    SELECT workflow_uuid, function_id FROM dbos_inbox_assignments a
    WHERE state = '{State.OPEN}' AND form = {among("forms")} AND EXISTS (
        SELECT FROM dbos_workflow_status
        WHERE workflow_uuid = a.workflow_uuid AND reason = '{Reason.WAITING}'
            AND name = {among("names")}
        FOR KEY SHARE SKIP LOCKED
    )
    """,
)


def follow_renamed_forms(db: Database) -> bool:
    """Wakes the workflows whose form is not in this code. Their bodies store its new name."""
    if missing := [path for (path,) in db.run(_FORMS) if not _exists(path)]:
        with db.transaction():
            names = list(definitions.workflows)
            rows.wake(db, db.run(_CALLS_WITH_FORMS, forms=missing, names=names))
    return False


def _exists(path: str) -> bool:
    try:
        forms.find(path)
    except CodeChanged:
        return False
    return True


CHORES = [
    Chore(set_aside_unwanted, 30),
    Chore(delete_orphan_files, 10),
    Chore(follow_renamed_forms, 30),
]
