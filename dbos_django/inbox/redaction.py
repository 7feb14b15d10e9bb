"""The inbox's part in ``redact()``. An assignment keeps who was asked, who answered, and when."""

from ..db.statements import Database, Statement, among
from ..features.redaction.payloads import value
from ..serialization.formats import REDACTED, REDACTED_WORD

# A folder with no workflow is one that ``tidying`` deletes, with its files.
_CLEAR = Statement(
    "inbox_clear_payloads",
    f"""
    WITH folders AS (
        UPDATE dbos_inbox_folders SET workflow_uuid = NULL WHERE workflow_uuid = {among("ids")}
    )
    UPDATE dbos_inbox_assignments SET title = '{REDACTED_WORD}',
        {value("details")}, details_format = '{REDACTED}',
        {value("answer")}, answer_format = '{REDACTED}'
    WHERE workflow_uuid = {among("ids")}
    """,
)


def clear(db: Database, ids: list[str]) -> None:
    db.run(_CLEAR, ids=ids)
