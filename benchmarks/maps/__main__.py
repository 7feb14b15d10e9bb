"""Prints the table of docs/fan-out.md. Each row has an empty database and a new worker."""

import argparse
import os
import subprocess
import sys
import time
from contextlib import suppress

import django
import psutil
from django.core.management import call_command
from django.db import connection

from ..contenders import DATABASE
from ..server import server


def _memory(worker: psutil.Process) -> int:
    """Returns the resident size of the worker's largest process."""
    with suppress(psutil.NoSuchProcess):
        return max(int(each.memory_info().rss) for each in (worker, *worker.children()))
    return 0


def _measure(count: int, concurrency: int | None) -> str:
    from .workflows import mapping

    command = [sys.executable, "-m", "django", "runworkflows", "--verbosity", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        try:
            worker, peak = psutil.Process(child.pid), 0
            mapping.start(20, concurrency).result()
            began, handle = time.perf_counter(), mapping.start(count, concurrency)
            while not handle.status().ended:
                peak = max(peak, _memory(worker))
                time.sleep(0.05)
            seconds = time.perf_counter() - began
            assert handle.result() == sum(range(count))
        finally:
            child.terminate()
    speed = f"{seconds:.1f} s | {count / seconds:,.0f}"
    return f"| {count:,} | {concurrency} | {speed} | {peak / 2**20:.0f} MiB |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.maps")
    parser.add_argument("--items", type=int, nargs="+", default=[1000, 10_000, 100_000])
    parser.add_argument("--concurrency", type=int, nargs="+", default=[5, 0], help="0 for none.")
    options = parser.parse_args()
    with server() as postgres:
        template = postgres.create()
        os.environ[DATABASE] = postgres.conninfo(template)
        os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.maps.settings"
        django.setup()
        call_command("migrate", verbosity=0)
        print("| Items | `concurrency` | Time | Items a second | Largest process |")
        print("|---|---|---|---|---|")
        for concurrency in options.concurrency:
            for count in options.items:
                connection.close()
                connection.settings_dict["NAME"] = name = postgres.create(template)
                os.environ[DATABASE] = postgres.conninfo(name)
                print(_measure(count, concurrency or None), flush=True)


main()
