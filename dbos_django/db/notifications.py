"""News between processes, by NOTIFY. It only shortens waits: every listener also polls."""

import logging
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psycopg
from django.db import Error as DjangoError

from ..background import start_thread
from ..conf import config
from . import worker_connection
from .django_connection import DjangoConnection
from .libpq import LibpqConnection
from .statements import Database, PostCommitEffects, Statement
from .wake_events import WakeEvent

CHANNEL = "dbos"
#: For this long after it has announced work, a process outside the workers announces no more.
#: A worker that hears of work looks again a little later than that.
QUIET_SECONDS = 0.005

_KEYS_PER_NOTICE = 850  # A payload is under 8,000 bytes.
_MAX_KEYS = 10 * _KEYS_PER_NOTICE


def key_of(workflow_id: str) -> str:
    """Short, and no user's data. A collision costs one needless look."""
    return f"{zlib.crc32(workflow_id.encode()):x}"


class Notice(NamedTuple):
    sender: str
    work: bool
    aborted: bool
    #: None if so much has changed that everybody should look.
    keys: list[str] | None

    @classmethod
    def parse(cls, payload: str) -> "Notice":
        head, _, keys = payload.partition(" ")
        sender, _, flags = head.partition(":")
        return cls(sender, "w" in flags, "a" in flags, None if "*" in flags else keys.split())


_NOTIFY = Statement("notify", f"SELECT pg_notify('{CHANNEL}', %(payload)s::text)")


def send_notice(
    db: Database, sender: str, *, work: bool, aborted: bool, changed: Iterable[str]
) -> None:
    """Call it after the commit: a transaction that notifies takes a server-wide lock to commit."""
    keys = [key_of(id) for id in changed]
    flags = "w" * work + "a" * aborted
    if len(keys) > _MAX_KEYS:
        keys, flags = [], flags + "*"
    for start in range(0, len(keys) or 1, _KEYS_PER_NOTICE):
        some = " ".join(keys[start : start + _KEYS_PER_NOTICE])
        db.run(_NOTIFY, payload=f"{sender}:{flags} {some}")


logger = logging.getLogger("dbos_django")

#: Shorter than the five seconds for which DROP DATABASE waits, after a test run say.
_IDLE_SECONDS = 2


class Notifier:
    def __init__(self) -> None:
        self.name = os.urandom(4).hex()
        #: Notifications are arriving, so polls can be rare.
        self.listening = False
        #: A worker sets these, to send this process's news in batches and to act on others'.
        self.relay: Callable[[PostCommitEffects], None] | None = None
        self.on_notice: Callable[[Notice], None] | None = None
        self._lock = threading.Lock()
        self._watchers: dict[str, set[WakeEvent]] = {}
        self._has_listener = False
        self._watched_at = 0.0
        self._quiet_until = 0.0

    @contextmanager
    def watch(self, ids: Iterable[str], wake_event: WakeEvent) -> Iterator[None]:
        """Sets the latch whenever one of these workflows may have changed."""
        keys = {key_of(id) for id in ids}
        with self._lock:
            for key in keys:
                self._watchers.setdefault(key, set()).add(wake_event)
        # A caller that waits for results is not starting workflows in a tight loop.
        self._quiet_until = 0
        try:
            yield
        finally:
            with self._lock:
                self._watched_at = time.monotonic()
                for key in keys:
                    self._watchers[key].discard(wake_event)
                    if not self._watchers[key]:
                        del self._watchers[key]

    def publish(self, effects: PostCommitEffects) -> None:
        """Spreads the news of a transaction that has committed."""
        if not effects:
            return
        self.wake(effects.changed)
        if self.relay is not None:
            self.relay(effects)
            return
        now = time.monotonic()
        if effects.changed or effects.aborted or (effects.work and now >= self._quiet_until):
            if effects.work:
                self._quiet_until = now + QUIET_SECONDS
            with suppress(DjangoError):  # The call has succeeded, and polls will find it.
                db = DjangoConnection()
                send_notice(
                    db,
                    self.name,
                    work=effects.work,
                    aborted=effects.aborted,
                    changed=effects.changed,
                )
        for report in effects.reports:
            report()

    def wake(self, ids: Iterable[str]) -> None:
        """Has this process's waiters for these workflows look again."""
        if self._watchers:
            self._wake(map(key_of, ids))

    def _wake(self, keys: Iterable[str] | None) -> None:
        with self._lock:
            for key in self._watchers if keys is None else keys:
                for wake_event in self._watchers.get(key, ()):
                    wake_event.set()

    def listen(self) -> None:
        """Makes sure of a listener. Outside a worker it leaves soon after the last waiter."""
        with self._lock:
            if not self._has_listener:
                self._has_listener = True
                start_thread("listener", self._listen)

    def _is_needed(self) -> bool:
        with self._lock:
            recent = time.monotonic() < self._watched_at + _IDLE_SECONDS
            needed = self._has_listener = bool(self.on_notice or self._watchers or recent)
            self.listening &= needed
            return needed

    def _listen(self) -> None:
        pooled = False
        while self._is_needed():
            try:
                if not pooled:
                    alias = config().listen_database or config().database
                    with worker_connection.connect(alias, "listener") as connection:
                        # Through a pooler, LISTEN would stay behind on somebody else's session.
                        pooled = not LibpqConnection(connection).direct
                        if not pooled:
                            self._hear(connection)
                            return
            except Exception as error:
                self.listening = False
                logger.debug("Not listening for notifications: %s", error)
            time.sleep(0.5)

    def _hear(self, connection: psycopg.Connection[object]) -> None:
        connection.execute(f"LISTEN {CHANNEL}")
        self.listening = True
        # Anything may have happened while nobody listened.
        self._receive(Notice("", work=True, aborted=True, keys=None))
        while self._is_needed():
            for notification in connection.notifies(timeout=0.5):
                self._receive(Notice.parse(notification.payload))

    def _receive(self, notice: Notice) -> None:
        if notice.sender != self.name:
            if self._watchers:
                self._wake(notice.keys)
            if self.on_notice is not None:
                self.on_notice(notice)


notifier = Notifier()
# A forked child has none of its parent's threads, and must not mistake itself for its parent.
os.register_at_fork(after_in_child=lambda: Notifier.__init__(notifier))
