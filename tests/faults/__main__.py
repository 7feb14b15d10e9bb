import argparse
import os
import shutil
import signal
import sys
import tempfile
import time

import django

from project.postgres import Cluster

# Frequent checkpoints keep each recovery short, and the mix deadlocks on purpose.
SERVER = {"max_connections": 150, "max_wal_size": "96MB", "deadlock_timeout": "50ms"}


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.faults")
    parser.add_argument("--workflows", type=int, default=1500, help="Children included.")
    parser.add_argument("--faults", type=int, default=13)
    parser.add_argument("--seed", type=int, default=1, help="Chooses the mix and the faults.")
    parser.add_argument("--without-fence", action="store_true", help="The run must then fail.")
    return parser.parse_args()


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
    cluster = Cluster(tempfile.mkdtemp(prefix="faults-"), SERVER)
    os.environ |= {
        "DJANGO_SETTINGS_MODULE": "tests.faults.settings",
        "FAULTS_SOCKETS": str(cluster.socket_dir),
        "FAULTS_HOST": str(cluster.socket_dir),
    }
    django.setup()
    from .trial import Trial

    trial = Trial(options, cluster)
    try:
        cluster.start()
        trial.run()
    finally:
        cluster.stop()
    summarize(trial, time.monotonic() - began)
    if trial.violations:
        sys.exit(f"The logs and the database are in {cluster.directory}")
    shutil.rmtree(cluster.directory)
    print("No violations.")


main()
