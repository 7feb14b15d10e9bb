"""A way to Postgres, on a private socket, that counts round trips and can lengthen them."""

import socket
import socketserver
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo

from .contenders.base import expect


class Proxy(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, folder: str, db: psycopg.Connection[Any], delay: float) -> None:
        super().__init__(f"{folder}/.s.PGSQL.{db.info.port}", socketserver.BaseRequestHandler)
        self.conninfo = make_conninfo(
            db.info.dsn, host=folder, hostaddr="", password=db.info.password or None
        )
        self.round_trips = 0
        self._delay = delay
        with socket.socket(fileno=socket.dup(db.fileno())) as direct:
            self._family, self._address = direct.family, direct.getpeername()
        self._counting = threading.Lock()

    def finish_request(self, request: Any, client_address: object) -> None:
        with socket.socket(self._family) as upstream:
            upstream.connect(self._address)
            if self._family != socket.AF_UNIX:
                upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            answers = threading.Thread(target=_pump, args=(upstream, request), daemon=True)
            answers.start()
            _pump(request, upstream, self._hold)
            answers.join()

    def _hold(self) -> None:
        """The whole delay falls on the way there, which takes one sleep and not two."""
        with self._counting:
            self.round_trips += 1
        time.sleep(self._delay)


def _pump(
    source: socket.socket, sink: socket.socket, hold: Callable[[], None] | None = None
) -> None:
    with suppress(OSError):
        while data := source.recv(256 * 1024):
            if hold:
                hold()
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


@contextmanager
def proxy(db: psycopg.Connection[Any], delay: float = 0) -> Iterator[Proxy]:
    """Leads to where ``db`` is connected."""
    with tempfile.TemporaryDirectory() as folder, Proxy(folder, db, delay) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
            expect("the proxy was used", server.round_trips > 0, True)
        finally:
            server.shutdown()
