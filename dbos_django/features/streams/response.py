"""``StreamResponse``, which sends a stream to a browser as server-sent events."""

import json
import time
from collections.abc import AsyncIterator, Iterator

from asgiref.sync import SyncToAsync, sync_to_async
from django.core.exceptions import BadRequest
from django.core.handlers.asgi import ASGIRequest
from django.core.serializers.json import DjangoJSONEncoder
from django.db import connections
from django.http import HttpRequest, StreamingHttpResponse

from ... import arguments
from ...arguments import Id
from ...db.django_connection import in_transaction
from ...errors import StreamAborted, WaitTimeout, WorkflowNotFound, WorkflowRedacted
from . import reading
from .cursor import Cursor, StreamUpdate

#: Proxies close a connection that stays silent, so a comment is sent after this long.
_QUIET_SECONDS = 15
#: It makes servers and proxies send the headers, and has the browser reconnect promptly.
_OPENING = "retry: 250\n\n"
_STILL_HERE = ":\n\n"
_DONE, _STOPPED = "event: end\ndata: done\n\n", "event: end\ndata: stopped\n\n"


class StreamResponse(StreamingHttpResponse):
    """A response that sends each value of a stream as it arrives. Check access before you make it.

    Each value is a ``message`` event, whose data is JSON. A ``discard`` event lists the ids of the
    messages to forget, and an ``end`` event says ``done`` or ``stopped``.

    After ``seconds`` the response ends. The browser then reconnects, passes the view's access check
    again, and continues where it was. An open response holds no database connection and, under
    ASGI, no thread.
    """

    def __init__(
        self,
        request: HttpRequest,
        id: Id,
        key: str,
        *,
        offset: int = 0,
        seconds: float = 300,
        encoder: type[json.JSONEncoder] = DjangoJSONEncoder,
    ) -> None:
        if last_id := request.headers.get("Last-Event-ID"):
            try:
                offset = arguments.integer(int(last_id), "offset")
            except ValueError:
                raise BadRequest("Last-Event-ID is not the id of an event.") from None
        self._cursor = Cursor(id, key, offset, skips=True, follows=True)
        self._ends_at = time.monotonic() + arguments.seconds(seconds, "seconds")
        self._encode = encoder().encode
        super().__init__(
            self._aevents() if isinstance(request, ASGIRequest) else self._events(),
            content_type="text/event-stream",
            headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"},
        )

    def _events(self) -> Iterator[str]:
        if is_shared := reading.can_share(self._cursor):
            _close_connections()
        yield _OPENING
        cursor = self._cursor
        while True:
            try:
                for update in reading.updates(
                    "follow_stream", cursor.id, cursor, self._timeout, is_shared=is_shared
                ):
                    yield self._render(update)
                    if self._is_over:
                        return
                yield _DONE
            except WaitTimeout:
                if not self._is_over:
                    yield _STILL_HERE
                    continue
            except (StreamAborted, WorkflowNotFound, WorkflowRedacted):
                yield _STOPPED
            return

    async def _aevents(self) -> AsyncIterator[str]:
        if is_shared := await reading.acan_share(self._cursor):
            await _release_requests_thread()
        yield _OPENING
        cursor = self._cursor
        while True:
            try:
                async for update in reading.aupdates(
                    "afollow_stream", cursor.id, cursor, self._timeout, is_shared=is_shared
                ):
                    yield self._render(update)
                    if self._is_over:
                        return
                yield _DONE
            except WaitTimeout:
                if not self._is_over:
                    yield _STILL_HERE
                    continue
            except (StreamAborted, WorkflowNotFound, WorkflowRedacted):
                yield _STOPPED
            return

    @property
    def _timeout(self) -> float:
        return min(_QUIET_SECONDS, self._ends_at - time.monotonic())

    @property
    def _is_over(self) -> bool:
        return time.monotonic() >= self._ends_at

    def _render(self, update: StreamUpdate) -> str:
        """An event's id is the offset to continue from, which the browser sends back."""
        events = [
            # An encoder that indents would otherwise end the data at its first line break.
            f"id: {at + 1}\ndata: " + self._encode(value).replace("\n", "\ndata: ") + "\n\n"
            for at, value in update.values.items()
        ]
        if update.discarded:
            ids = json.dumps([str(at + 1) for at in update.discarded])
            events.insert(0, f"event: discard\ndata: {ids}\n\n")
        return "".join(events)


def _close_connections() -> None:
    """Closes those that the view has used, which Django would keep until the response ends."""
    for connection in connections.all(initialized_only=True):
        if not in_transaction(connection):
            connection.close()


async def _release_requests_thread() -> None:
    """Ends the thread that Django has started for this request, and closes its connections.

    Django keeps both until the response ends. It starts another thread if it needs one again, as it
    does to close the response. asgiref has no call for this, so this reaches into its registry.
    """
    await sync_to_async(_close_connections)()
    context = SyncToAsync.thread_sensitive_context.get(None)
    # An executor that the project has given to the context is the project's to shut down.
    if context is None or getattr(context, "_executor", None) is not None:
        return
    if (executor := SyncToAsync.context_to_thread_executor.pop(context, None)) is not None:
        executor.shutdown(wait=False)
