"""Starts a database, a worker and uvicorn, and prints the tables of docs/agents.md."""

import argparse
import asyncio
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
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


def _conversations(*, in_one_body: bool) -> None:
    from . import conversations, workflows

    chat = workflows.chat_in_one_body if in_one_body else workflows.chat
    conversations.measure(chat, 2)  # The worker's first turns are slower.
    print(conversations.HEADER)
    for turns in (50, 200) if in_one_body else (50, 200, 500):
        print(conversations.measure(chat, turns), flush=True)


_TABLES: dict[str, Callable[[], None]] = {
    "tokens": _token_streams,
    "conversation": partial(_conversations, in_one_body=False),
    "one-body": partial(_conversations, in_one_body=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=_TABLES)
    names = [only] if (only := parser.parse_args().only) else list(_TABLES)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with server() as postgres:
        os.environ[DATABASE] = postgres.conninfo(postgres.create())
        os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.agents.settings"
        django.setup()
        call_command("migrate", verbosity=0)
        with _running("django", "runworkflows", "--verbosity", "0"):
            for name in names:
                _TABLES[name]()


main()
