"""The median time of each admin page, filter and search, on a table of a million workflows.

A request goes through Django's test client, so its time includes the middleware, every query and
the templates. The database is a throwaway one, on DATABASE_URL's server or else a private one.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlencode

import django
from psycopg.conninfo import conninfo_to_dict

from .admin_data import LONG, load
from .server import server

TARGET_MS = 200
#: A function's page sums up many workflows, and has longer.
FUNCTION_TARGET_MS = 300
ROOT = "/admin/dbos_django/"
LIST = f"{ROOT}workflowstatus/"
#: The pages that say that they take longer. They are timed, and not held to the target.
UNBOUNDED = "whole table"
_ALL_CHECKOUTS = "name=shop.checkout&period=30d&deep=1"
_WAITING = {
    "name": "shop.checkout",
    "status": "SUSPENDED",
    "at": '["SUSPENDED", "charge", "message", "confirmation"]',
}

Request = tuple[str, str, dict[str, Any] | None]


def requests(size: int) -> Iterator[Request]:
    for period in ("1h", "24h", "7d", "30d"):
        yield f"Overview of {period}", f"{LIST}overview/?period={period}", None
        for name in ("shop.checkout", "shop.nightly_report"):
            yield f"Function {name}, {period}", f"{LIST}function/?name={name}&period={period}", None
    yield f"Function shop.checkout, {UNBOUNDED}", f"{LIST}function/?{_ALL_CHECKOUTS}", None
    yield "Functions", f"{LIST}functions/", None
    yield "Functions, 30d", f"{LIST}functions/?period=30d", None
    yield "Function: the checkouts at one position", f"{LIST}?{urlencode(_WAITING)}", None
    now = datetime.now(UTC)
    old = {
        key: f"{now - timedelta(days=n):%Y-%m-%dT%H:%M}"
        for key, n in [("since", 25), ("until", 20)]
    }
    statuses = "live ENQUEUED DELAYED PENDING SUSPENDED SUCCESS ERROR CANCELLED blocked crashing"
    queries: list[dict[str, Any]] = [
        {},
        {"p": 20},
        {"p": 200},
        *({"status": status} for status in statuses.split()),
        {"status": "MAX_RECOVERY_ATTEMPTS_EXCEEDED"},
        *({"name": name} for name in ("shop.checkout", "shop.nightly_report", "none")),
        *({"queue_name": queue} for queue in ("mail", "reports")),
        *({"application_version": version} for version in ("v9", "v0")),
        *({"created": period} for period in ("1h", "30d")),
        old,
        old | {"name": "shop.nightly_report"},
        *({"attribute": pair} for pair in ("tenant=7", "channel=app", "tenant=none")),
        {"status": "ERROR", "name": "shop.checkout", "error_type": "CardDeclined"},
        {"status": "ERROR", "queue_name": "mail", "created": "7d"},
        {"parent_workflow_id": LONG},
        *({"q": term} for term in ("order-400", "order-4", "order-", "none", "order 400", "400")),
        *({"q": term} for term in ("shop.order:400", "tenant=7", "nightly")),
    ]
    for query in queries:
        shown = " ".join(f"{key}={value}" for key, value in query.items())
        yield f"List {shown}", f"{LIST}?{urlencode(query)}", None
    for name in ("shop.nightly_report", "none"):
        yield f"List name={name}, {UNBOUNDED}", f"{LIST}?name={name}&deep=1", None
    yield "Workflow", f"{LIST}order-400/change/", None
    for page in (1, 50, 100):
        yield f"Workflow of 10,000 steps, page {page}", f"{LIST}{LONG}/change/?page={page}", None
    yield "Its step with a value of 5 MB", f"{LIST}{LONG}/payload/?step=50", None
    for verb in ("fork", "rewind", "delete"):
        yield f"Confirm a {verb} of it", f"{LIST}{LONG}/{verb}/?from_step=5000", None
    for verb in ("cancel", "resume", "send"):
        yield f"Confirm a {verb}", f"{LIST}order-{size // 4 * 4}/{verb}/", None
    everything = {"action": "fork", "index": 0, "select_across": 1, "_selected_action": "any"}
    yield "Confirm a fork of a day's failures", f"{LIST}?status=ERROR&created=24h", everything
    yield "An order with its workflows", "/admin/shop/order/400/change/", None
    for model, key in [("queuestate", "mail"), ("schedule", "report-1"), ("worker", "worker-1")]:
        yield f"All of {model}", f"{ROOT}{model}/", None
        yield f"One {model}", f"{ROOT}{model}/{key}/change/", None


def measure(size: int, runs: int, only: str = "") -> list[str]:
    """Prints each median, and returns the titles of those that miss the target."""
    from django.contrib.auth.models import User
    from django.test import Client

    client, missed = Client(headers={"host": "localhost"}), []
    user, _ = User.objects.get_or_create(username="timer", is_staff=True, is_superuser=True)
    client.force_login(user)
    for title, url, form in requests(size):
        if only not in title:
            continue
        times = []
        for _run in range(runs):
            began = time.perf_counter()
            response = client.get(url) if form is None else client.post(url, form)
            times.append((time.perf_counter() - began) * 1000)
            if response.status_code != 200:
                raise SystemExit(f"{url} answered {response.status_code}.")
        median = statistics.median(times)
        target = FUNCTION_TARGET_MS if title.startswith("Function ") else TARGET_MS
        if slow := median >= target and UNBOUNDED not in title:
            missed.append(title)
        print(f"{median:7.0f} ms  {title}{'  (over the target)' * slow}", flush=True)
    return missed


def set_up_django(conninfo: str) -> None:
    options = conninfo_to_dict(conninfo)
    os.environ["DATABASE_URL"] = f"postgresql:///{options.pop('dbname')}?{urlencode(options)}"
    os.environ["DJANGO_SETTINGS_MODULE"] = "project.settings"
    os.environ.setdefault("SECRET_KEY", os.urandom(16).hex())
    django.setup()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.admin_pages", description=__doc__)
    parser.add_argument("--workflows", type=int, default=1_000_000, help="At least 1,000.")
    parser.add_argument("--runs", type=int, default=5, help="Requests for each median.")
    parser.add_argument("--only", default="", help="Only the pages whose titles hold this.")
    options = parser.parse_args()
    if options.workflows < 1000 or options.runs < 1:
        parser.error("It needs at least 1,000 workflows and 1 run.")
    with server() as postgres:
        set_up_django(postgres.conninfo(postgres.create()))
        print(f"Loading {options.workflows:,} workflows ...", file=sys.stderr)
        load(options.workflows)
        missed = measure(options.workflows, options.runs, options.only)
    sys.exit(f"{len(missed)} missed their target." if missed else 0)


if __name__ == "__main__":
    main()
