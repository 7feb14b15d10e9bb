"""Starts a database, a worker and uvicorn, and prints the tables of docs/agents.md."""

import asyncio
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import django
import psutil
from django.core.management import call_command

from ..contenders import DATABASE
from ..server import server


@contextmanager
def _running(*arguments: str, **environment: str) -> Iterator[psutil.Process]:
    command = [sys.executable, "-m", *arguments]
    with subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.DEVNULL
    ) as child:
        try:
            yield psutil.Process(child.pid)
        finally:
            child.terminate()


def _token_streams() -> None:
    from . import tokens

    with tempfile.TemporaryDirectory() as directory:
        socket = f"{directory}/web"
        with _running(
            *("uvicorn", "--factory", "django.core.asgi:get_asgi_application", "--uds", socket),
            *("--log-level", "warning", "--lifespan", "off"),
            **{DATABASE: f"{os.environ[DATABASE]} application_name='{tokens.WEB}'"},
        ) as web:
            while not Path(socket).exists():
                time.sleep(0.1)
            print(tokens.HEADER)
            for case in tokens.CASES:
                print(asyncio.run(tokens.measure(socket, web, *case)), flush=True)


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with server() as postgres:
        os.environ[DATABASE] = postgres.conninfo(postgres.create())
        os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.agents.settings"
        django.setup()
        call_command("migrate", verbosity=0)
        with _running("django", "runworkflows", "--verbosity", "0"):
            _token_streams()


main()
