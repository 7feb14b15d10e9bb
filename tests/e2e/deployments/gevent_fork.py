"""A program that forks under gevent while it listens, as gunicorn may with --preload."""

from gevent import monkey

monkey.patch_all()

import os  # noqa: E402
import threading  # noqa: E402

import django  # noqa: E402
import gevent  # noqa: E402

django.setup()

from dbos_django.db.notifications import notifier  # noqa: E402
from tests.support.common import wait_until  # noqa: E402

with notifier.watch(["any"], threading.Event()):
    notifier.listen()
    wait_until(lambda: notifier.listening)

if child := os.fork():
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
gevent.wait(timeout=2)  # Lets the greenlets that survived the fork run until they end, if they do.
with notifier.watch(["any"], threading.Event()):
    notifier.listen()
    wait_until(lambda: notifier.listening)
