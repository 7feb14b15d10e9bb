"""Records what timing decided in an async body, so that a replay can decide the same.

Timing decides two things: which of several calls and timers ends first, and what the event loop's
clock says. A body that awaits one call at a time and has no timers leaves nothing to decide, and so
has no journal.

The journal is written ahead. An entry is committed before any call that the body made after it may
start. An entry that a crash loses has therefore had no effect outside the process.
"""

from collections import deque
from collections.abc import Container, Iterable
from itertools import islice
from typing import Any, Literal, NamedTuple

from ..db.ownership import NotWritten, Write, not_written, owned_batch
from ..db.statements import Database, keyed


class Entry(NamedTuple):
    """One entry of a journal.

    | Kind    | Meaning                                            | ``subject`` | ``value``      |
    |---------|----------------------------------------------------|-------------|----------------|
    | call    | A call's result was handed to the body             | Its step id |                |
    | timer   | A timer fired                                      | Its name    |                |
    | clock   | The body read the clock                            | A name      | Milliseconds   |
    | restart | The workflow was retried, forked or rewound        |             | Milliseconds   |
    | failure | The workflow failed. A retry drops some entries    | Step ids    | Their keys     |
    | exact   | Calls from here on followed from a failure         | Last id + 1 |                |
    | reset   | The entries that follow replace all earlier ones   |             |                |
    """

    #: The step id that the body's next call would have got at that moment.
    position: int
    kind: Literal["call", "timer", "clock", "restart", "failure", "exact", "reset"]
    subject: Any = None
    value: Any = None

    @property
    def key(self) -> str:
        return f"{self.kind} {self.subject}"


class Journal:
    """The journal of one run: what earlier runs have left to replay, and what this one adds."""

    is_retried = False

    def __init__(self, recorded: list[Entry]) -> None:
        #: The entries that this run has replayed or added, in order.
        self.entries: list[Entry] = []
        #: The calls and timers that have yet to be replayed, in order.
        self.ahead = deque(entry for entry in recorded if entry.kind in ("call", "timer"))
        self._calls = {entry.subject for entry in self.ahead if entry.kind == "call"}
        self._readings = {entry.subject: entry for entry in recorded if entry.kind == "clock"}
        #: The last time that the workflow was retried, forked or rewound.
        self.restarted_at = max((e.value for e in recorded if e.kind == "restart"), default=0)
        self._exact = [entry for entry in recorded if entry.kind == "exact"]
        #: How many changes this run has made, and how many of them are committed.
        self.changes = self.saved = 0
        self._unsaved: list[Entry] = []
        self._must_rewrite = False

    @classmethod
    def after_retry(cls, recorded: list[Entry], errors: Container[int]) -> "Journal":
        """Returns the journal without what led to the last failure, if a retry has removed that.

        ``errors`` are the step ids at which the history has an error.
        """
        last = recorded[-1] if recorded else None
        if last is None or last.kind != "failure" or any(id in errors for id in last.subject):
            return cls(recorded)
        dropped = set(last.value)
        journal = cls([e for e in recorded if e.kind != "failure" and e.key not in dropped])
        journal.is_retried = journal._must_rewrite = True
        return journal

    def add(self, entry: Entry) -> None:
        # An entry that comes before some that are already stored cannot simply be appended.
        self._must_rewrite |= bool(self.ahead) and entry.kind in ("call", "timer")
        self.entries.append(entry)
        self._unsaved.append(entry)
        self.changes += 1

    def follow(self) -> None:
        """Notes that the next recorded entry has been replayed."""
        self.entries.append(self.ahead.popleft())

    def expects(self, step_id: int) -> bool:
        """Returns whether an earlier run recorded when it handed over this call's result."""
        return step_id in self._calls

    def insert(self, entry: Entry) -> None:
        """Puts an entry before those that have yet to be replayed."""
        self.ahead.appendleft(entry)
        self._calls.add(entry.subject)
        self._must_rewrite = True
        self.changes += 1

    def skip(self) -> None:
        """Drops the next recorded entry, which is about something that the code no longer does."""
        self.ahead.popleft()
        self._must_rewrite = True
        self.changes += 1

    def restart(self, now: int) -> None:
        self.restarted_at = now
        self.add(Entry(1, "restart", value=now))

    def read_clock(self, position: int, name: str, now: int) -> int:
        """Returns the time that an earlier run read at this point, or else records ``now``."""
        if (entry := self._readings.pop(name, None)) is not None:
            self.entries.append(entry)
        else:
            # A deploy has added this reading if later ones exist. The clock must not run backwards.
            later = next((e for e in self._readings.values() if e.position >= position), None)
            self.add(entry := Entry(position, "clock", name, later.value if later else now))
        return int(entry.value)

    def goes_past(self, position: int) -> bool:
        """Returns whether an earlier run recorded something that this one has yet to reach."""
        last = [*islice(reversed(self.ahead), 1), *islice(reversed(self._readings.values()), 1)]
        return any(entry.position >= position for entry in last)

    def end_with(self, failure: list[Entry]) -> None:
        self._must_rewrite |= bool(self.ahead)
        self.ahead.clear()
        for entry in failure:
            self.add(entry)

    def take_unsaved(self) -> list[Entry]:
        """Returns the entries that the next write must append."""
        unsaved, self._unsaved = self._unsaved, []
        if not self._must_rewrite:
            return unsaved
        self._must_rewrite = False
        restart = [Entry(1, "restart", value=self.restarted_at)] * bool(self.restarted_at)
        kept = [*restart, *self._exact, *self._readings.values()]
        return [Entry(1, "reset"), *kept, *self.entries, *self.ahead]


def parse(rows: Iterable[list[list[Any]]]) -> list[Entry]:
    """Returns the entries that are in force, given each stored row's entries in order."""
    entries: list[Entry] = []
    for entry in (Entry(*values) for row in rows for values in row):
        if entry.kind == "reset":
            entries.clear()
        else:
            entries.append(entry)
    return entries


def as_write(entries: list[Entry], after_row: int) -> Write:
    """Returns the values for one write. A row holds one position, so a fork can cut between any."""
    rows: list[dict[str, Any]] = []
    for entry in entries:
        if not rows or rows[-1]["step"] != entry.position:
            rows.append({"number": after_row + len(rows) + 1, "step": entry.position, "list": []})
        rows[-1]["list"].append(list(entry))
    return {"journal": rows, "last": after_row + len(rows)}


_WRITE_JOURNALS = owned_batch(
    "write_journals",
    "journal json, last int",
    f"""
    saved AS (
        INSERT INTO dbos_journal (workflow_uuid, number, function_id, entries)
        SELECT owned.id, number, step, list::text
        FROM owned, json_to_recordset(owned.journal) AS r(number int, step int, list json)
        ON CONFLICT (workflow_uuid, number)
        DO UPDATE SET function_id = excluded.function_id, entries = excluded.entries
    ),
    -- A worker of the first release leaves a journal behind when it clears a history.
    stale AS (
        DELETE FROM dbos_journal j USING owned
        WHERE j.workflow_uuid = {keyed("owned.id")} AND j.number > owned.last
    )
    """,
)


def write_journals(db: Database, rows: list[Write]) -> dict[int, NotWritten]:
    """Appends to the journals of a batch of runs."""
    checked = [row["after"].copy() for row in rows]
    missed = not_written(db.run(_WRITE_JOURNALS, rows=rows))
    for index, row in enumerate(rows):
        if index not in missed:
            row["after"].replace(checked[index], -row["last"])
    return missed


def rows_of(id: str) -> str:
    """Returns SQL for a workflow's journal, as rows for ``History.add``."""
    return f"""
        SELECT -number, NULL::text, entries, NULL::text, NULL::text, NULL::text,
            NULL::int, NULL::bigint, NULL::bigint, NULL::bigint, NULL::bool
        FROM dbos_journal WHERE workflow_uuid = {id}
    """
