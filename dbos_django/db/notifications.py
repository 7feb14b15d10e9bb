"""Sends and receives Postgres notifications (NOTIFY), which tell other processes about changes.

A notification only makes a wait shorter. It can be lost, so everything that listens also polls.
"""

import logging
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import psycopg
from django.db import Error as DjangoError

from .. import forks
from ..background import start_thread
from ..conf import config
from . import worker_connection
from .django_connection import DjangoConnection
from .libpq import LibpqConnection
from .statements import Database, PostCommitEffects, Statement
from .wake_events import Wakeable

CHANNEL = "dbos"
#: After a process that is not a worker has announced new work, it announces no more for this long.
#: A worker that is notified of work looks again slightly later than this, and so finds the rest.
QUIET_SECONDS = 0.005

# Postgres limits a notification's payload to 8,000 bytes.
_KEYS_PER_NOTICE = 850
_MAX_KEYS = 10 * _KEYS_PER_NOTICE


def key_of(workflow_id: str) -> str:
    """Returns a short hash that stands for a workflow id in a notification.

    An id may be long or hold private data. A collision only causes one unnecessary query.
    """
    return f"{zlib.crc32(workflow_id.encode()):x}"


class Notice(NamedTuple):
    """The parsed payload of one notification."""

    #: The ``name`` of the ``Notifier`` that sent it.
    sender: str
    #: These two mean the same as in ``PostCommitEffects``.
    new_work: bool
    aborted: bool
    #: The ``key_of`` each workflow that has changed. None means that every waiter should check.
    keys: list[str] | None

    @classmethod
    def parse(cls, payload: str) -> "Notice":
        head, _, keys = payload.partition(" ")
        sender, _, flags = head.partition(":")
        return cls(sender, "w" in flags, "a" in flags, None if "*" in flags else keys.split())


_NOTIFY = Statement("notify", f"SELECT pg_notify('{CHANNEL}', %(payload)s::text)")


def send_notice(
    db: Database, sender: str, *, new_work: bool, aborted: bool, changed: Iterable[str]
) -> None:
    """Notifies other processes of a change.

    Call it after the change has committed. A transaction that contains a NOTIFY takes a server-wide
    lock while it commits, which would make all such commits run one at a time.
    """
    keys = [key_of(id) for id in changed]
    flags = "w" * new_work + "a" * aborted
    if len(keys) > _MAX_KEYS:
        keys, flags = [], flags + "*"
    for start in range(0, len(keys) or 1, _KEYS_PER_NOTICE):
        some = " ".join(keys[start : start + _KEYS_PER_NOTICE])
        db.run(_NOTIFY, payload=f"{sender}:{flags} {some}")


logger = logging.getLogger("dbos_django")

#: How long the listener stays connected after the last wait has ended. It is shorter than the five
#: seconds for which DROP DATABASE waits for other sessions, as it does after a test run.
_IDLE_SECONDS = 2
_PROBE_SECONDS = 2


def _hears_engine(listener: psycopg.Connection[object]) -> bool:
    """Whether a notification that is sent in the engine's database reaches this connection.

    Nothing else tells a pooler's session mode from its transaction mode. In the latter, the LISTEN
    may stay on a session that others use, so it is for a channel that is never notified again.
    """
    channel = f"dbos_probe_{os.urandom(8).hex()}"
    with worker_connection.connect(config().database, "probe") as sender:
        listener.execute(f"LISTEN {channel}")
        sender.execute(f"NOTIFY {channel}")
    heard = list(listener.notifies(timeout=_PROBE_SECONDS, stop_after=1))
    listener.execute(f"UNLISTEN {channel}")
    return any(notification.channel == channel for notification in heard)


def _halt_if_inherited(pid: int) -> None:
    """Stops a listener for good if it was started in another process, ``pid``.

    Under gevent a thread is a greenlet, which survives a fork. The child starts a listener of its
    own. This one must not even return, because ``threading`` has forgotten it and would raise.
    """
    while os.getpid() != pid:
        time.sleep(3600)


class Notifier:
    """The object that publishes this process's changes and wakes its waiters.

    Each process has one, ``notifier``. It listens on a background thread with its own connection.
    """

    def __init__(self) -> None:
        self.name = os.urandom(4).hex()
        #: True while the listener is connected. Waiters can then poll less often.
        self.listening = False
        #: A worker sets these two. ``relay`` takes over sending, so that notifications go out in
        #: batches, and ``on_notice`` is called for each notification from another process.
        self.relay: Callable[[PostCommitEffects], None] | None = None
        self.on_notice: Callable[[Notice], None] | None = None
        self._lock = threading.Lock()
        self._watchers: dict[str, set[Wakeable]] = {}
        self._has_listener = False
        #: Whether a test notification has arrived, for each alias that has been tried.
        self._hears: dict[str, bool] = {}
        self._has_warned = False
        self._watched_at = 0.0
        self._quiet_until = 0.0

    @contextmanager
    def watch(self, ids: Iterable[str], wake_event: Wakeable) -> Iterator[None]:
        """Sets ``wake_event`` whenever one of these workflows may have changed."""
        keys = {key_of(id) for id in ids}
        with self._lock:
            for key in keys:
                self._watchers.setdefault(key, set()).add(wake_event)
        # A caller that waits is not starting workflows in a tight loop, so its next start can be
        # announced at once.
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
        """Wakes waiters, notifies other processes and sends signals, after a commit."""
        if not effects:
            return
        self.wake(effects.changed)
        if self.relay is not None:
            self.relay(effects)
            return
        now = time.monotonic()
        if effects.changed or effects.aborted or (effects.new_work and now >= self._quiet_until):
            if effects.new_work:
                self._quiet_until = now + QUIET_SECONDS
            # The change has committed, and polling will find it even if the notification fails.
            with suppress(DjangoError):
                db = DjangoConnection()
                send_notice(
                    db,
                    self.name,
                    new_work=effects.new_work,
                    aborted=effects.aborted,
                    changed=effects.changed,
                )
        for report in effects.reports:
            report()

    def wake(self, ids: Iterable[str]) -> None:
        """Wakes the waiters in this process that are watching these workflows."""
        if self._watchers:
            self._wake(map(key_of, ids))

    def _wake(self, keys: Iterable[str] | None) -> None:
        with self._lock:
            for key in self._watchers if keys is None else keys:
                for wake_event in self._watchers.get(key, ()):
                    wake_event.set()

    def listen(self) -> None:
        """Starts the listener thread, unless it is running.

        Outside a worker, the thread exits soon after the last wait has ended.
        """
        with self._lock:
            if not self._has_listener:
                self._has_listener = True
                start_thread("listener", partial(self._listen, os.getpid()))

    def _is_needed(self, pid: int) -> bool:
        _halt_if_inherited(pid)
        with self._lock:
            recent = time.monotonic() < self._watched_at + _IDLE_SECONDS
            needed = self._has_listener = bool(self.on_notice or self._watchers or recent)
            self.listening &= needed
            return needed

    def _listen(self, pid: int) -> None:
        can_listen = True
        while self._is_needed(pid):
            try:
                if can_listen:
                    alias = config().listen_database or config().database
                    with worker_connection.connect(alias, "listener") as connection:
                        if can_listen := self._can_listen(connection):
                            self._receive_while_needed(connection, pid)
                            return
            except Exception as error:
                _halt_if_inherited(pid)  # A fork takes the connection away.
                self.listening = False
                self._report_failure(str(error).strip())
            time.sleep(0.5)

    def _can_listen(self, connection: psycopg.Connection[object]) -> bool:
        if (alias := config().listen_database) is None:
            # A pooler may be in transaction mode, and would hand the listening session to another
            # client. Finding out leaves state on that session, so only LISTEN_DATABASE is tried.
            return LibpqConnection(connection).direct
        if alias not in self._hears:
            self._hears[alias] = _hears_engine(connection)
        if not self._hears[alias]:
            self._report_failure(
                "A test notification did not arrive. The alias must lead to the same database as "
                f"{config().database!r}, directly or through a pooler in session mode."
            )
        return self._hears[alias]

    def _report_failure(self, cause: str) -> None:
        """Warns, once until it listens again, a project that has asked for notifications."""
        alias = config().listen_database
        if alias is None or self._has_warned:
            logger.debug("Not listening for notifications: %s", cause)
        else:
            self._has_warned = True
            logger.warning(
                "This process cannot listen on LISTEN_DATABASE (%r), so it polls. %s", alias, cause
            )

    def _receive_while_needed(self, connection: psycopg.Connection[object], pid: int) -> None:
        connection.execute(f"LISTEN {CHANNEL}")
        self.listening, self._has_warned = True, False
        # Notifications were missed while we were not listening, so have everybody check.
        self._receive(Notice("", new_work=True, aborted=True, keys=None))
        while self._is_needed(pid):
            for notification in connection.notifies(timeout=0.5):
                self._receive(Notice.parse(notification.payload))

    def _receive(self, notice: Notice) -> None:
        if notice.sender != self.name:
            if self._watchers:
                self._wake(notice.keys)
            if self.on_notice is not None:
                self.on_notice(notice)


notifier = Notifier()
# A forked child has no listener thread. It also needs a name of its own, or it would ignore its
# parent's notifications.
forks.on_fork(lambda: Notifier.__init__(notifier))
