"""What the released shop has started is finished by today's."""

import os
import subprocess
import sys
from urllib.parse import quote

import pytest
from django.conf import settings
from django.db import connection

from tests.e2e.upgrade.releases import RELEASES, extract
from tests.support.manual import ROOT

PRELUDE = """
import django
django.setup()
from datetime import timedelta
from pathlib import Path
from django.core.management import call_command
from django.test import Client
import dbos_django as dbos
from dbos_django import testing
from dbos_django.models import WorkflowStatus
from project.models import *
assert Path(dbos.__file__).parent.parent == Path.cwd()
call_command("migrate", verbosity=0)
customer = Client(SERVER_NAME="localhost")
"""

BEGIN = """
from django.utils import timezone
from project.workflows import dunning, nightly_report
product = Product.objects.create(name="Kettle", price=100, stock=50)

def place(quantity, card="good"):
    form = {"email": "a@example.com", "product": product.pk, "quantity": quantity, "card": card}
    assert customer.post("/", form).status_code == 302

for quantity in (1, 1, 1, 5, 5):
    place(quantity)
customer.post("/orders/1/confirm/")
testing.advance(60)
nightly_report.start(timezone.now())
invoice = Invoice.objects.create(email="a@example.com", amount=20, card="good")
dunning.using(id=invoice.workflow_id, subject=invoice).start(invoice.pk, invoice.email)
place(1, "flaky")
testing.drain()
place(1)
print(customer.cookies["sessionid"].value)
"""

FINISH = """
import sys
from django.contrib.auth.models import User
from project.workflows import nightly_report
customer.cookies["sessionid"] = sys.argv[1]
manager = Client(SERVER_NAME="localhost")
manager.force_login(User.objects.create_superuser("manager"))
manager.post("/admin/shop/order/", {"action": "approve", "_selected_action": 4})
for number in (2, 4, 6, 7):
    assert customer.post(f"/orders/{number}/confirm/").status_code == 302
dbos.cancel_many(["order-3", "order-5"])
testing.advance(120)
testing.run(nightly_report, testing.now())
testing.advance(timedelta(days=1.1))

statuses = list(Order.objects.order_by("pk").values_list("status", flat=True))
assert statuses == ["cancelled" if n in (3, 5) else "shipped" for n in range(1, 8)], statuses
kept = Charge.objects.filter(captured=True, refunded=False).values_list("reference", flat=True)
assert sorted(kept) == ["invoice-1", *(f"order-{n}" for n in (1, 2, 4, 6, 7))], kept
assert (Product.objects.get().stock, Invoice.objects.get().status) == (41, "paid")
assert sum(SalesReport.objects.values_list("orders", flat=True)) == 5
unfinished = WorkflowStatus.objects.exclude(status__in=["SUCCESS", "CANCELLED"])
assert not unfinished, [(row.pk, dbos.handle(row.pk).why()) for row in unfinished]
"""


@pytest.fixture
def database_url(transactional_db):
    name = f"shop_upgrade_{os.getpid()}"
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE DATABASE {name} TEMPLATE template0")
    server = connection.settings_dict
    yield f"postgresql://{server['USER']}@/{name}?host={quote(server['HOST'])}&port={server['PORT']}"
    with connection.cursor() as cursor:
        cursor.execute(f"DROP DATABASE {name} (FORCE)")


def test_orders_and_invoices_in_flight_finish(database_url, tmp_path):
    env = os.environ | {
        "DJANGO_SETTINGS_MODULE": "project.settings",
        "DATABASE_URL": database_url,
        "SECRET_KEY": settings.SECRET_KEY,
    }

    def run(folder, script, *args):
        command = [sys.executable, "-c", PRELUDE + script, *args]
        done = subprocess.run(
            command, cwd=folder, env=env, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    extract(RELEASES[0], tmp_path, "dbos_django", "project", "migrations", "templates")
    run(ROOT, FINISH, run(tmp_path, BEGIN).split()[-1])
