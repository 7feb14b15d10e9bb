"""A proxy in front of the tests' Postgres that can lose an answer, or be down."""

import selectors
import shutil
import socket
import tempfile
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from django.db import connections


@dataclass
class Loss:
    request: bytes
    after: bytes
    times: int
    #: The server gets the request, and only its answer is lost.
    delivered: bool
    happened: int = 0


class Proxy:
    def __init__(self, host=None, port=None):
        settings = connections["default"].settings_dict
        self._host = host or settings["HOST"]
        self._port = int(port or settings["PORT"] or 5432)
        self.directory = tempfile.mkdtemp(prefix="proxy")
        #: While this is set, connections are closed as they come.
        self.down = False
        self._losses, self._sockets = [], set()
        self._lock = threading.Lock()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(Path(self.directory, f".s.PGSQL.{self._port}")))
        self._listener.listen(100)
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        _shut(self._listener)
        self._listener.close()
        self.drop_connections()
        shutil.rmtree(self.directory)

    def route(self):
        """Sends this process's new connections through the proxy. Give it as ``prepare=``."""
        connections.close_all()
        connections["default"].settings_dict["HOST"] = self.directory

    @contextmanager
    def routed(self):
        direct = connections["default"].settings_dict["HOST"]
        self.route()
        try:
            yield
        finally:
            connections.close_all()
            connections["default"].settings_dict["HOST"] = direct

    def lose_answer(self, request=b"COMMIT", *, after=b"", times=1, delivered=True):
        """Cuts a connection that sends ``request``, if it has sent ``after`` since its BEGIN.

        A worker names its statements ``dbos_<name>``. Elsewhere they begin ``/* dbos:<name> */``.
        """
        self._losses.append(Loss(request, after, times, delivered))
        return self._losses[-1]

    def drop_connections(self):
        for end in self._sockets.copy():
            _shut(end)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _connect(self):
        if not self._host.startswith("/"):
            return socket.create_connection((self._host, self._port))
        server = socket.socket(socket.AF_UNIX)
        try:
            server.connect(f"{self._host}/.s.PGSQL.{self._port}")
        except OSError:
            server.close()
            raise
        return server

    def _serve(self, client):
        ends = {client}
        # Before the look at ``down``, so that no connection slips past the start of an outage.
        self._sockets.add(client)
        with suppress(OSError):
            if not self.down:
                ends.add(server := self._connect())
                self._sockets |= ends
                self._relay(client, server)
        self._sockets -= ends
        for end in ends:
            _shut(end)
            end.close()

    def _relay(self, client, server):
        transaction, loss = b"", None
        with selectors.DefaultSelector() as selector:
            selector.register(client, selectors.EVENT_READ, server)
            selector.register(server, selectors.EVENT_READ, client)
            while True:
                for key, _ in selector.select():
                    if not (data := key.fileobj.recv(1 << 16)):
                        return
                    if loss and key.fileobj is server:
                        return
                    # A long request comes in pieces, and the server answers only the whole.
                    if key.fileobj is client and self._losses and not loss:
                        transaction = (b"" if b"BEGIN" in data else transaction[-100_000:]) + data
                        loss = self._due_loss(data, transaction)
                        if loss and not loss.delivered:
                            return
                    key.data.sendall(data)

    def _due_loss(self, data, transaction):
        only_prepares = data.startswith(b"P") and data[5:6] != b"\0"
        # "COMMIT" must not match "READ COMMITTED".
        data = data.replace(b"COMMITTED", b"")
        with self._lock:
            for loss in [] if only_prepares else self._losses:
                if (
                    loss.happened < loss.times
                    and loss.request in data
                    and loss.after in transaction
                ):
                    loss.happened += 1
                    return loss
        return None


def _shut(end):
    """Closing is not enough: a forked worker holds copies of these sockets."""
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
