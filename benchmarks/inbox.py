"""The median time of the inbox's pages, with 100,000 closed and 1,000 open assignments.

All of them are for the one user who opens the pages. Of the closed ones, 80% were answered, 10%
timed out, and 10% belong to cancelled workflows. The pages are timed both before and after a worker
has marked those last ones as dormant. A request goes through Django's test client.
"""

import argparse
import statistics
import sys
import time
from typing import Any

from django import forms

from .admin_pages import TARGET_MS, set_up_django
from .server import server


class Decision(forms.Form):
    approved = forms.BooleanField(required=False)


_LOAD = """
    CREATE TEMPORARY TABLE plan AS
    SELECT n, 'refund-' || n AS id, dbos_now() - n * 1000::bigint AS at, CASE
        WHEN n <= %(open)s THEN 'open' WHEN mod(n, 10) = 0 THEN 'cancelled'
        WHEN mod(n, 10) = 1 THEN 'timed_out' ELSE 'answered'
    END AS fate
    FROM generate_series(1, %(open)s + %(closed)s) n;

    INSERT INTO dbos_workflow_status (workflow_uuid, name, queue_name, status, reason, subjects)
    SELECT id, 'refund', 'default',
        CASE fate WHEN 'open' THEN 'SUSPENDED' WHEN 'cancelled' THEN 'CANCELLED' ELSE 'SUCCESS' END,
        CASE fate WHEN 'open' THEN 'waiting' END, jsonb_build_array('shop.order:' || n)
    FROM plan;

    INSERT INTO dbos_step_attempts (
        workflow_uuid, function_id, attempt, function_name, started_at_epoch_ms
    )
    SELECT id, 1, 0, 'DBOS.assign', at FROM plan;

    INSERT INTO dbos_operation_outputs (workflow_uuid, function_id, function_name)
    SELECT id, 1, 'DBOS.assign' FROM plan WHERE fate IN ('answered', 'timed_out');

    INSERT INTO dbos_waiters (workflow_uuid, kind, target_uuid, key)
    SELECT id, 'message', id, 'dbos.inbox.1' FROM plan WHERE fate = 'open';

    INSERT INTO dbos_inbox_assignments (
        id, workflow_uuid, function_id, is_latest, tenant, state, title, form, details,
        details_format, assignees, reassignments, sends_mail, created_at, due_at
    )
    SELECT gen_random_uuid(), id, 1, true, '', CASE fate WHEN 'cancelled' THEN 'open' ELSE fate END,
        'Refund for order ' || n, %(form)s, '{"description": "", "form_kwargs": {}}',
        'portable_json', jsonb_build_array(%(key)s), '[]', true, at, dbos_now() + 86400000
    FROM plan;

    ANALYZE
"""


def load(closed: int, open: int) -> Any:
    """Writes the rows straight into the tables, and returns the user."""
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.db import connection

    from dbos_django.inbox.forms import path_of
    from project.models import Order, Product

    call_command("migrate", verbosity=0)
    user = User.objects.create(username="timer", is_staff=True, is_superuser=True)
    group = user.groups.create(name="support")
    product = Product.objects.create(name="Mug", price=1, stock=1)
    Order.objects.create(pk=1, customer="0" * 32, product=product, total=1)
    values: dict[str, Any] = {
        "open": open,
        "closed": closed,
        "form": path_of(Decision),
        "key": f"group:{group.pk}",
    }
    with connection.cursor() as cursor:
        cursor.execute(_LOAD, values)
    return user


def measure(user: Any, runs: int) -> int:
    """Prints each median, and returns how many miss the target."""
    from django.test import Client

    from dbos_django import inbox

    client, missed = Client(headers={"host": "localhost"}), 0
    client.force_login(user)
    root, waiting = "/admin/dbos_inbox/assignment/", inbox.for_user(user)
    print(f"{waiting.count():,} are waiting.")
    for title, url in {
        "Waiting for me": root,
        "Its last page": f"{root}?page=1000000",
        "Waiting for anybody": f"{root}all/",
        "One assignment": f"{root}{waiting[0].pk}/",
        "The admin's index, with the count": "/admin/",
        "The subject's page": "/admin/shop/order/1/change/",
    }.items():
        times = []
        for _run in range(runs):
            began = time.perf_counter()
            status = client.get(url).status_code
            times.append((time.perf_counter() - began) * 1000)
            if status != 200:
                raise SystemExit(f"{url} answered {status}.")
        missed += (median := statistics.median(times)) >= TARGET_MS
        print(f"{median:7.0f} ms  {title}", flush=True)
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inbox", description=__doc__)
    parser.add_argument("--closed", type=int, default=100_000)
    parser.add_argument("--open", type=int, default=1000, help="At least 1.")
    parser.add_argument("--runs", type=int, default=7, help="Requests for each median.")
    options = parser.parse_args()
    if options.open < 1 or options.runs < 1 or options.closed < 0:
        parser.error("It needs at least 1 open assignment and 1 run.")
    with server() as postgres:
        set_up_django(postgres.conninfo(postgres.create()))
        from dbos_django.db.django_connection import DjangoConnection
        from dbos_django.features import chores

        user = load(options.closed, options.open)
        print("Just after the cancellations:")
        measure(user, options.runs)
        chores.do_all(DjangoConnection())
        print("After a worker's chores:")
        missed = measure(user, options.runs)
    sys.exit(f"{missed} missed the target of {TARGET_MS} ms." if missed else 0)


if __name__ == "__main__":
    main()
