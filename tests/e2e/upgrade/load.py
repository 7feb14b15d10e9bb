"""A web process of the release: it starts and signals workflows until the file "stop" appears."""

import time
from pathlib import Path

from django.db import transaction

import dbos_django as dbos
from tests.app.models import Effect
from tests.e2e.upgrade.workflows import traffic

AT_ONCE = 12


def run():
    number, waiting = 0, set()
    while waiting or not Path("stop").exists():
        while len(waiting) < AT_ONCE and not Path("stop").exists():
            number += 1
            with transaction.atomic():
                Effect.objects.create(key="started", value=number)
                waiting.add(traffic.using(id=f"traffic {number}").start(number).id)
        for parked in dbos.list_workflows(ids=list(waiting), status="SUSPENDED") if waiting else []:
            dbos.send(parked, None, "go")
            waiting.remove(parked.id)
        time.sleep(0.05)
