"""The errors of real HTTP clients, caught in a workflow's body."""

import asyncio
import json
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import httpx
import pytest
import requests

import dbos_django as dbos
from dbos_django import serialization as s
from dbos_django.models import OperationOutput
from tests.support.common import result

SECRET = "hunter2"
HEADERS = {"Authorization": f"Bearer {SECRET}", "Cookie": f"session={SECRET}"}


class NotFound(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"error": "é" * 100_000 if "large" in self.path else "é"}).encode()
        self.send_response(404)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After", "3")
        self.send_header("Set-Cookie", f"session={SECRET}")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), NotFound) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


async def with_aiohttp(url):
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await session.get(url, headers=HEADERS)


@dbos.step(name="values.fetch")
def fetch(client, place):
    url = f"http://{place}?key={SECRET}"
    if client == "urllib":
        urllib.request.urlopen(urllib.request.Request(url, headers=HEADERS))
    elif client == "aiohttp":
        asyncio.run(with_aiohttp(url))
    else:
        get = {"requests": requests.get, "httpx": httpx.get}[client]
        get(url.replace("//", f"//al:{SECRET}@"), headers=HEADERS).raise_for_status()


@dbos.workflow(name="values.look_up")
def look_up(client, place):
    try:
        fetch(client, place)
    except (requests.HTTPError, httpx.HTTPStatusError) as e:
        request, response = e.request, e.response
        assert (request.method, json.loads(response.text)) == ("GET", response.json())
        return response.status_code, response.headers["retry-after"], response.json()
    except urllib.error.HTTPError as e:
        return e.code, e.headers["Retry-After"], json.loads(e.read())
    except aiohttp.ClientResponseError as e:
        return e.status, e.headers["Retry-After"], e.message


def test_a_body_reads_the_response_and_no_credential_is_stored(start_worker, host):
    start_worker()
    for client in ("requests", "httpx", "urllib", "aiohttp"):
        handle = look_up.start(client, f"{host}/orders")
        # An error of aiohttp has no body.
        expected = 404, "3", "Not Found" if client == "aiohttp" else {"error": "é"}
        assert result(handle) == expected
        assert result(dbos.fork(handle.id, from_step=2)) == expected
    errors = OperationOutput.objects.values_list("error", flat=True)
    assert [(SECRET in text, "/orders" in text) for text in errors] == [(False, True)] * 8


def stored(client, place):
    with pytest.raises((requests.HTTPError, httpx.HTTPStatusError)) as caught:
        fetch.definition.fn(client, place)
    loaded = s.load_error(*s.dump_error(s.load_error(*s.dump_error(caught.value))))
    assert type(loaded) is type(caught.value)
    assert bool(loaded.response) is bool(caught.value.response)
    return loaded


@pytest.mark.parametrize("client", ["requests", "httpx"])
def test_what_was_not_kept_says_so(client, host):
    error = stored(client, f"{host}/large")
    assert len(error.response.content) == 64 * 1024
    with pytest.raises(ValueError, match="Only the first 65,536 bytes"):
        error.response.json()
    with pytest.raises(AttributeError, match=r"response\.cookies was not kept"):
        _ = error.response.cookies
    with pytest.raises(KeyError, match="Set-Cookie was not kept"):
        error.response.headers["Set-Cookie"]

    wrapper = RuntimeError(f"Failed: http://al:{SECRET}@{host}/?key={SECRET}")
    wrapper.__context__, wrapper.lock = error, threading.Lock()
    payload = s.dump_error(wrapper)
    assert SECRET not in payload.text
    with pytest.raises(AttributeError, match=r"RuntimeError\.lock was not kept"):
        _ = s.load_error(*s.dump_error(s.load_error(*payload))).lock
