import base64
from contextlib import contextmanager
from contextvars import ContextVar

import dbos_django as dbos
from tests.support.common import book, mark

tenant = ContextVar("tenant", default=None)


class Tenant:
    def capture(self):
        return tenant.get()

    @contextmanager
    def restore(self, value):
        token = tenant.set(value)
        try:
            yield
        finally:
            tenant.reset(token)


class Hidden:
    name = "hidden"

    def encode(self, text):
        return base64.b85encode(text.encode()).decode()

    def decode(self, text):
        return base64.b85decode(text).decode()


@dbos.step(name="stored.names")
def names():
    return {"all": {f"name {n}" for n in range(12)}}


@dbos.workflow(name="stored.loop")
def loop(more):
    for count, name in enumerate((names()["all"] | more) - {"name 0"}):
        if count == 6:
            dbos.recv()
        book("name", name)


@dbos.step(name="stored.quote")
def quote():
    from tests.e2e.stored import lazy

    return [lazy.Quote(5), lazy.Tier.GOLD, lazy.Pair(1), lazy.Buyer(name="Al")]


@dbos.step(name="stored.decline")
def decline():
    from tests.e2e.stored.lazy import Declined

    raise Declined("no funds")


@dbos.workflow(name="stored.lazy_values")
def lazy_values():
    values = quote()
    dbos.recv()
    return repr(values)


@dbos.workflow(name="stored.lazy_error")
def lazy_error():
    try:
        decline()
    except Exception as error:
        dbos.recv()
        return type(error).__name__


@dbos.step(name="stored.whose")
def whose(key):
    mark(key, tenant.get())


@dbos.workflow(name="stored.tenanted")
def tenanted(key, wait=False):
    if wait:
        dbos.compensate(whose, "undo")
        dbos.recv()
    whose(str(key))
