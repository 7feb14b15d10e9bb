"""What `run.py demo` runs: the shop and a worker, on a database that is ready for them."""

import os
import signal
import socket
import subprocess
import sys
import time
from typing import Any

from django.conf import settings
from django.contrib.auth.models import Group, User
from django.core.management import call_command
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connection

from dbos_django.models import WorkflowStatus
from project.apps import MANAGERS, OWNERS
from project.models import Product
from project.secret import stored_secret

HOST = "127.0.0.1"


class Command(BaseCommand):
    help = "Migrate, stock the shop, then run it with a worker until Ctrl-C."
    stopping = False

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--port", type=int, default=8000)

    def handle(self, *args: Any, port: int, **options: Any) -> None:
        try:
            socket.create_server((HOST, port)).close()
        except OSError as error:
            raise CommandError(
                f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
                "Choose another with --port."
            ) from error
        call_command("migrate", verbosity=0)
        if not Product.objects.exists():
            call_command("loaddata", "products", verbosity=0)
            if not WorkflowStatus.objects.exists():
                self.say("Giving the shop three days of history ...")
                call_command("seed")
        password = admin_password()
        User.objects.get(username="admin").groups.add(
            *Group.objects.filter(name__in=[MANAGERS, OWNERS])
        )
        os.environ.setdefault("SITE_URL", f"http://{HOST}:{port}")  # The worker's mails link here.
        connection.close()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self.stop)
        self.serve(port, password)

    def stop(self, *_: object) -> None:
        self.stopping = True

    def serve(self, port: int, password: str) -> None:
        # runserver's own banner would bury ours. Errors go to stderr.
        web = manage("runserver", f"{HOST}:{port}", "--noreload", stdout=subprocess.DEVNULL)
        worker = manage("runworkflows")
        announced = False
        try:
            while not self.stopping:
                if web.poll() is not None:
                    raise CommandError("The web server stopped. Its error is above.")
                if (code := worker.poll()) is not None:
                    if code > 0:
                        raise CommandError("The worker stopped. Its error is above.")
                    worker = manage("runworkflows")
                    self.say(f"The worker is gone. Its successor is process {worker.pid}.")
                if not announced and (announced := listening(port)):
                    self.say(
                        f"\n  Shop    http://{HOST}:{port}/\n"
                        f"  Admin   http://{HOST}:{port}/admin/\n"
                        f"          user: admin  password: {password}\n"
                        f"  Worker  process {worker.pid}. Try `kill -9` on it during an order.\n\n"
                        "  The shop's history has failures and a blocked order, to repair in the "
                        "admin.\n"
                        "  Ctrl-C stops everything. The data is kept.\n"
                    )
                time.sleep(0.1)
        finally:
            # Postgres stops when this process exits, so the worker has to finish first.
            web.terminate()
            worker.terminate()
            web.wait()
            worker.wait()

    def say(self, text: str) -> None:
        self.stdout.write(text)
        self.stdout.flush()


def admin_password() -> str:
    """Create the admin user if there is none. An existing one's password is never replaced."""
    password = stored_secret(settings.DATA_DIR / "admin_password", nbytes=12)
    user = User.objects.filter(username="admin").first()
    if user is None:
        User.objects.create_superuser("admin", "admin@example.com", password=password)
    elif not user.check_password(password):
        return "(your own; `manage.py changepassword admin` resets it)"
    return password


def manage(*args: str, stdout: int | None = None) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-u", settings.BASE_DIR / "manage.py", *args],
        env={
            **os.environ,
            "DATABASE_URL": settings.DATABASE_URL,
            "DJANGO_RUNSERVER_HIDE_WARNING": "true",
        },
        stdout=stdout,
    )


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
