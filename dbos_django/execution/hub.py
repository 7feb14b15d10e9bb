"""This process's end of the news: it wakes local waiters, and tells and hears other processes."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import psycopg
from django.db import Error as DjangoError

from ..background import start_thread
from ..conf import config
from ..store import link, notices
from ..store.db import News
from ..store.notices import Notice
from ..store.session import Session
from ..store.wire import Wire
from .latches import Latch

logger = logging.getLogger("dbos_django")

#: Shorter than the five seconds for which DROP DATABASE waits, after a test run say.
_IDLE_SECONDS = 2


class Hub:
    def __init__(self) -> None:
        self.name = os.urandom(4).hex()
        #: Notifications are arriving, so polls can be rare.
        self.listening = False
        #: A worker sets these, to send this process's news in batches and to act on others'.
        self.relay: Callable[[News], None] | None = None
        self.on_notice: Callable[[Notice], None] | None = None
        self._lock = threading.Lock()
        self._watchers: dict[str, set[Latch]] = {}
        self._has_listener = False
        self._watched_at = 0.0
        self._quiet_until = 0.0

    @contextmanager
    def watch(self, ids: Iterable[str], latch: Latch) -> Iterator[None]:
        """Sets the latch whenever one of these workflows may have changed."""
        keys = {notices.key_of(id) for id in ids}
        with self._lock:
            for key in keys:
                self._watchers.setdefault(key, set()).add(latch)
        # A caller that waits for results is not starting workflows in a tight loop.
        self._quiet_until = 0
        try:
            yield
        finally:
            with self._lock:
                self._watched_at = time.monotonic()
                for key in keys:
                    self._watchers[key].discard(latch)
                    if not self._watchers[key]:
                        del self._watchers[key]

    def publish(self, news: News) -> None:
        """Spreads the news of a transaction that has committed."""
        if not news:
            return
        self.wake(news.changed)
        if self.relay is not None:
            self.relay(news)
            return
        now = time.monotonic()
        if news.changed or news.aborted or (news.work and now >= self._quiet_until):
            if news.work:
                self._quiet_until = now + notices.QUIET_SECONDS
            with suppress(DjangoError):  # The call has succeeded, and polls will find it.
                db = Session()
                notices.send(
                    db, self.name, work=news.work, aborted=news.aborted, changed=news.changed
                )
        for report in news.reports:
            report()

    def wake(self, ids: Iterable[str]) -> None:
        """Has this process's waiters for these workflows look again."""
        if self._watchers:
            self._wake(map(notices.key_of, ids))

    def _wake(self, keys: Iterable[str] | None) -> None:
        with self._lock:
            for key in self._watchers if keys is None else keys:
                for latch in self._watchers.get(key, ()):
                    latch.set()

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
                    with link.connect(alias, "listener") as connection:
                        # Through a pooler, LISTEN would stay behind on somebody else's session.
                        pooled = not Wire(connection).direct
                        if not pooled:
                            self._hear(connection)
                            return
            except Exception as error:
                self.listening = False
                logger.debug("Not listening for notifications: %s", error)
            time.sleep(0.5)

    def _hear(self, connection: psycopg.Connection[object]) -> None:
        connection.execute(f"LISTEN {notices.CHANNEL}")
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


hub = Hub()
# A forked child has none of its parent's threads, and must not mistake itself for its parent.
os.register_at_fork(after_in_child=lambda: Hub.__init__(hub))
