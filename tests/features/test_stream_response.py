"""Server-sent events, and the reader that async code shares."""

import asyncio
import threading

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core.asgi import get_asgi_application
from django.db import connection, connections, transaction
from django.urls import path

import dbos_django as dbos
from dbos_django import testing
from dbos_django.features.streams import response
from dbos_django.models import WorkflowStatus
from tests.app.models import Account
from tests.support.common import PATIENCE, wait_until

pytestmark = pytest.mark.urls(__name__)

OPENING, DONE = "retry: 250\n\n", "event: end\ndata: done\n\n"


@transaction.non_atomic_requests
def events(request, id):
    WorkflowStatus.objects.filter(pk=id).exists()  # As an access check would.
    return dbos.StreamResponse(request, id, "out", seconds=float(request.GET.get("seconds", 60)))


urlpatterns = [path("<id>", events)]


@dbos.step(retries=1, retry_delay=0)
def speak():
    dbos.write_stream("out", f"attempt\n\ndata: {dbos.current().attempt}")
    if dbos.current().attempt == 1:
        raise ConnectionError


@dbos.workflow
def speech():
    dbos.recv()
    speak()


SECOND = 'id: 2\ndata: "attempt\\n\\ndata: 2"\n\n'


@pytest.fixture(params=["wsgi", "asgi"])
def get(request, client, async_client):
    async def through_asgi(url, **headers):
        reply = await async_client.get(url, headers=headers)
        return b"".join([part async for part in reply.streaming_content]).decode()

    def through_wsgi(url, **headers):
        return b"".join(client.get(url, headers=headers).streaming_content).decode()

    return through_wsgi if request.param == "wsgi" else async_to_sync(through_asgi)


def test_events_resume_discard_and_end(db, get, client):
    handle = speech.start()
    assert get(f"/{handle.id}?seconds=0") == OPENING  # The browser would reconnect.
    dbos.send(handle.id, None)
    testing.drain()
    assert get(f"/{handle.id}") == OPENING + SECOND + DONE
    resumed = get(f"/{handle.id}", **{"Last-Event-ID": "1"})
    assert resumed == OPENING + 'event: discard\ndata: ["1"]\n\n' + SECOND + DONE
    assert get("/unknown") == OPENING + "event: end\ndata: stopped\n\n"
    for bad in ("x", "-1", "9" * 30):
        assert client.get(f"/{handle.id}", headers={"Last-Event-ID": bad}).status_code == 400


def sessions():
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")
        return cursor.fetchone()[0]


async def request(application, url, received):
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request"})

    async def send(message):
        received.append(message.get("body", b"").decode())

    scope = {"type": "http", "method": "GET", "path": url, "headers": [(b"host", b"testserver")]}
    await application(scope, incoming.get, send)


def test_open_responses_hold_no_thread_and_share_their_connections(transactional_db, monkeypatch):
    monkeypatch.setattr(response, "_QUIET_SECONDS", 0.5)
    application, handles = get_asgi_application(), speech.start_many([()] * 10)
    threads_before, sessions_before = threading.active_count(), sessions()

    def check_and_finish():
        # The reader, the listener and this thread.
        wait_until(lambda: threading.active_count() <= threads_before + 3, "threads to end")
        wait_until(lambda: sessions() <= sessions_before + 3, "connections to close")
        dbos.cancel(handles[0].id)
        dbos.send_many([(handle.id, None) for handle in handles[1:]])
        testing.drain()
        connections.close_all()

    async def main():
        pages, tasks = [], []
        for handle in handles * 4:
            pages.append(received := [])
            tasks.append(asyncio.create_task(request(application, f"/{handle.id}", received)))
            while OPENING not in received:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
        while ":\n\n" not in received:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await sync_to_async(check_and_finish, thread_sensitive=False)()
        await asyncio.gather(*tasks)
        return ["".join(page).replace(":\n\n", "") for page in pages]

    pages = asyncio.run(asyncio.wait_for(main(), PATIENCE))
    for number, page in enumerate(pages):
        assert page.endswith("data: stopped\n\n" if number % 10 == 0 else SECOND + DONE)
        assert ("data: 1" in page) == ("event: discard" in page)


def test_the_shared_reader_ends_as_any_reader_does(transactional_db):
    waiting, cancelled = speech.start(), speech.start()
    dbos.cancel(cancelled.id)

    async def read(id):
        return [value async for value in dbos.aread_stream(id, "out", timeout=0.05)]

    async def main():
        ids = [waiting.id, cancelled.id, "unknown"]
        return await asyncio.gather(*map(read, ids), return_exceptions=True)

    errors = [type(error) for error in async_to_sync(main)()]
    assert errors == [dbos.WaitTimeout, dbos.StreamAborted, dbos.WorkflowNotFound]


def test_readers_get_model_instances(transactional_db):
    account = Account.objects.create(name="ann")
    handle = dbos.workflow(lambda it: dbos.write_stream("out", it), name="shows").start(account)
    testing.drain()

    async def read():
        return [value async for value in dbos.aread_stream(handle.id, "out")]

    for [value] in (async_to_sync(read)(), list(dbos.read_stream(handle.id, "out"))):
        assert (type(value), value.name) == (Account, "ann")
