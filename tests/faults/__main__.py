import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import django

from tests.support.programs import find

from .servers import Servers
from .worker import REMOVALS

#: Each round of faults is a shuffle of these. ``Mischief`` or ``Incidents`` has a method for each,
#: except for those of the last line, which are in ``unruly``.
ROUND = (
    *("kill", "kill_executor", "terminate", "freeze", "freeze_supervisor", "freeze_executor"),
    *("drop_connections", "lose_answers") * 2,
    *("cut_off", "crash_postgres", "crash_backend", "restart_behind_pgbouncer"),
    *("read_only", "fill_disk", "fail_over", "rolling_deploy", "bad_deploy"),
    *("hang", "crash", "stall", "leak", "fork", "dirty_sessions"),
)


def kinds(text):
    if unknown := set(text.split(",")) - set(ROUND):
        raise argparse.ArgumentTypeError(
            f"there is no fault {min(unknown)!r}. Choose from {', '.join(sorted(set(ROUND)))}."
        )
    return text.split(",")


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.faults")
    parser.add_argument("--workflows", type=int, default=1500, help="At least, children included.")
    parser.add_argument("--faults", type=int, help="By default, one round of every kind.")
    parser.add_argument("--seed", type=int, default=1, help="Chooses the mix and the faults.")
    parser.add_argument("--only", type=kinds, metavar="KIND,...", help="Inject only these faults.")
    parser.add_argument(
        "--without", choices=REMOVALS, help="Take this out of the workers. The run must then fail."
    )
    parser.add_argument(
        "--patience", type=float, help="Seconds without progress, at the end, that mean stuck."
    )
    options = parser.parse_args()
    options.round = list(options.only or ROUND)
    if "restart_behind_pgbouncer" in options.round and not find("pgbouncer"):
        if options.only:
            parser.error("restart_behind_pgbouncer needs PgBouncer, which is not installed.")
        print("PgBouncer is not installed, so restart_behind_pgbouncer is left out.")
        options.round.remove("restart_behind_pgbouncer")
    if options.faults is None:
        options.faults = len(options.round)
    return options


def counts(counter):
    return ", ".join(f"{what.replace('_', ' ')} {n:,}" for what, n in counter.items())


def summarize(trial, seconds):
    from .fleet import by_quarter

    struck, done = trial.mischief.struck, trial.operator.done
    print(f"Seed {trial.options.seed}, {seconds:.0f} s")
    print(f"Work: {counts(trial.totals)}")
    print(f"Faults ({struck.total()}): {counts(dict(sorted(struck.items())))}")
    print(f"Operator ({done.total():,}): {counts(dict(sorted(done.items())))}")
    if trial.samples:
        print("Peaks in each quarter, of the worker that lived through it all:")
        quarters = by_quarter(trial.samples)
        for field in quarters[0]._fields:
            print(f"  {field:12}", *(f"{getattr(usage, field):5}" for usage in quarters))
    for violation in trial.violations:
        print(f"VIOLATION: {violation}")


def main():
    options, began = parse(), time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    # Short enough for a socket's path, and within reach of PgBouncer's account.
    servers = Servers(Path(tempfile.mkdtemp(prefix="faults-", dir="/tmp")))
    os.environ |= {
        "DJANGO_SETTINGS_MODULE": "tests.faults.settings",
        "FAULTS_DIRECTORY": str(servers.directory),
        "FAULTS_HOST": str(servers.host),
    }
    django.setup()
    from .trial import Trial

    trial = Trial(options, servers)
    try:
        servers.primary.start()
        trial.run()
    finally:
        servers.stop()
    summarize(trial, time.monotonic() - began)
    if trial.violations:
        sys.exit(f"The logs and the database are in {servers.directory}")
    shutil.rmtree(servers.directory)
    print("No violations.")


main()
