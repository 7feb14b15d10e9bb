"""Stores the requests and responses that HTTP clients attach to exceptions, without credentials.

The clients' classes are recognised by name, so that none of the libraries has to be installed.
"""

import io
import json
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from contextvars import Context
from typing import Any
from urllib.error import HTTPError
from urllib.response import addinfourl

from .classes import CODECS_BY_TYPE

MAX_BODY = 64 * 1024
_BODY_WAIT_SECONDS = 2
_BODY = "__dbos_body__"

_CLIENTS = frozenset(("requests", "httpx", "httpcore", "aiohttp", "urllib", "urllib3", "http"))
_RESPONSES = {("requests", "Response"), ("httpx", "Response"), ("aiohttp", "ClientResponse")}
_REQUESTS = {
    ("requests", "Request"),
    ("requests", "PreparedRequest"),
    ("httpx", "Request"),
    ("aiohttp", "RequestInfo"),
}
_HEADERS = {
    ("requests", "CaseInsensitiveDict"),
    ("httpx", "Headers"),
    ("multidict", "CIMultiDict"),
    ("multidict", "CIMultiDictProxy"),
    ("http", "HTTPMessage"),
}
_RESPONSE_FIELDS = (
    *("status_code", "status", "reason", "reason_phrase", "encoding", "ok", "is_success"),
    *("is_error", "is_client_error", "is_server_error", "is_redirect", "http_version"),
)

# Only these headers are stored. Any other may be a credential, since an API can give its key any
# name.
_SAFE_HEADER = re.compile(
    r"content-(type|length|language)|retry-after(-ms)?|date|etag|last-modified|allow|location"
    r"|(x-)?(request|correlation)-id|(x-)?rate-?limit(-[\w-]+)?",
    re.IGNORECASE,
)
_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
# The punctuation after a quoted URL is not part of its query.
_QUERY = re.compile(r"""(?<=\S)\?[\w%&=](\S*[^\s'"),>])?""")


def without_secrets(text: str) -> str:
    """Removes the user, the password and the query from each URL in the text."""
    return _QUERY.sub("?…", _USERINFO.sub("", text))


def scrubbed(node: Any) -> Any:
    """Applies ``without_secrets`` to every string in a tree of JSON values."""
    if isinstance(node, list):
        return [scrubbed(item) for item in node]
    if isinstance(node, dict):
        return {key: scrubbed(item) for key, item in node.items()}
    return without_secrets(node) if isinstance(node, str) else node


def _kinds(value: object) -> set[tuple[str, str]]:
    """Returns the top-level package and the name of the value's class and of each of its bases."""
    return {(str(cls.__module__).partition(".")[0], cls.__name__) for cls in type(value).__mro__}


def involves_client(exc: BaseException) -> bool:
    """Returns whether an HTTP client raised this exception, or one that led to it."""
    pending: list[object] = [exc]
    seen = set()
    while pending:
        item = pending.pop()
        if not isinstance(item, BaseException) or id(item) in seen:
            continue
        seen.add(id(item))
        if any(package in _CLIENTS for package, _ in _kinds(item)):
            return True
        pending += (item.__cause__, item.__context__, *item.args)
        pending += item.exceptions if isinstance(item, BaseExceptionGroup) else ()
    return False


class StoredHeaders(Mapping[str, str]):
    """The headers that are safe to store. Names are not case-sensitive."""

    def __init__(self, headers: Any) -> None:
        self._headers = {
            name.lower(): without_secrets(str(value))
            for name, value in headers.items()
            if isinstance(name, str) and _SAFE_HEADER.fullmatch(name)
        }

    def __getitem__(self, name: str) -> str:
        if not _SAFE_HEADER.fullmatch(name):
            raise KeyError(f"The header {name} was not kept with the error. Read it in the step.")
        return self._headers[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    def __len__(self) -> int:
        return len(self._headers)

    def __repr__(self) -> str:
        return repr(self._headers)


def not_kept(owner: str, name: str) -> AttributeError:
    """Returns the error for reading an attribute that was not stored with an exception."""
    return AttributeError(
        f"{owner}.{name} was not kept when the error was stored. Read it inside the step, and "
        "return or raise what the workflow needs."
    )


class _Stored:
    """The base of the stand-ins for requests and responses. Their attributes are stored fields."""

    _what: str

    def __init__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)

    def __getattr__(self, name: str) -> Any:
        raise not_kept(self._what, name)


class StoredRequest(_Stored):
    """A stand-in for a request, with its ``method`` and ``url``."""

    _what = "request"

    def __repr__(self) -> str:
        return f"<Request [{self.method} {self.url}]>"


class StoredResponse(_Stored):
    """A stand-in for a response: its status, reason, URL, safe headers and part of its body."""

    _what = "response"

    @property
    def text(self) -> str:
        content: bytes = self.content
        try:
            return content.decode(vars(self).get("encoding") or "utf-8", "replace")
        except LookupError:
            return content.decode("utf-8", "replace")

    def json(self, **options: Any) -> Any:
        if vars(self).get("truncated"):
            raise ValueError(
                f"Only the first {len(self.content):,} bytes of the response were kept when the "
                "error was stored. Parse it inside the step."
            )
        return json.loads(self.text.removeprefix("\ufeff"), **options)

    def __bool__(self) -> bool:
        """Returns False for an error status if the response came from requests, as it does."""
        return bool(vars(self).get("ok", True) or "status_code" not in vars(self))

    def __repr__(self) -> str:
        return f"<Response [{vars(self).get('status_code', vars(self).get('status'))}]>"


#: The class that is rebuilt for each tag.
READERS = {"request": StoredRequest, "response": StoredResponse, "headers": StoredHeaders}


def tag_of(value: object) -> str | None:
    """Returns the tag for a request, a response or headers, and None for any other value.

    A type that the project has registered with ``register_type`` is left to its own codec.
    """
    if type(value) in CODECS_BY_TYPE:
        return None
    kinds = _kinds(value)
    for tag, known in (("request", _REQUESTS), ("response", _RESPONSES), ("headers", _HEADERS)):
        if kinds & known or type(value) is READERS[tag]:
            return tag
    return None


def fields_of(value: Any, tag: str, room: int) -> dict[str, Any]:
    """Returns the fields to store for a value with this tag."""
    if tag == "headers":
        return dict(StoredHeaders(value))
    if isinstance(value, _Stored):
        return dict(vars(value))
    if tag == "response":
        return _response(value, room)
    urls = [name for name in ("url", "real_url") if hasattr(value, name)]
    return {"method": value.method} | {n: without_secrets(str(getattr(value, n))) for n in urls}


def _response(response: Any, room: int) -> dict[str, Any]:
    fields: dict[str, Any] = {"headers": StoredHeaders(response.headers)}
    # A client's properties raise if the response does not have that part.
    for name in (*_RESPONSE_FIELDS, "request", "url"):
        with suppress(Exception):
            value = getattr(response, name)
            fields[name] = without_secrets(str(value)) if name == "url" else value
    # Store the body only if it has already been read. The public attribute would download a stream
    # of any length.
    if isinstance(body := vars(response).get("_content"), bytes):
        limit = _body_limit(room)
        fields |= {"content": body[:limit], "truncated": len(body) > limit}
    return fields


def _body_limit(room: int) -> int:
    return max(0, min(MAX_BODY, room // 4))


def urllib_body(exc: HTTPError, room: int) -> bytes | None:
    """Reads the start of the body from urllib's error, which is itself the open response.

    It reads on another thread with a timeout, so that a stalled server cannot hold up the worker.
    """
    if _BODY not in vars(exc):
        read: list[bytes] = []

        def download() -> None:
            with suppress(Exception):
                read.append(bytes(exc.read(MAX_BODY)))

        thread = threading.Thread(target=download, daemon=True)
        Context().run(thread.start)
        thread.join(_BODY_WAIT_SECONDS)
        vars(exc)[_BODY] = read[0] if read else None
    body: bytes | None = vars(exc)[_BODY]
    return body and body[: _body_limit(room)]


def reopen(exc: HTTPError, body: bytes | None) -> None:
    """Makes ``read()`` work on an error of urllib's that has been rebuilt."""
    vars(exc)[_BODY] = body
    exc.fp = _MissingBody() if body is None else io.BytesIO(body)
    addinfourl.__init__(exc, exc.fp, exc.headers, exc.filename, exc.code)


class _MissingBody(io.BytesIO):
    """A file that stands in for a body that was not stored, and says so when it is read."""

    def read(self, size: int | None = -1) -> bytes:
        raise not_kept("HTTPError", "read()")
