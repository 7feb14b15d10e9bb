"""What the admin's tests share: workflows in each state, users, and the text of pages."""

import html
import re

from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.test import Client

import dbos_django as dbos
from dbos_django import testing
from dbos_django.admin import links
from dbos_django.models import WorkflowStatus
from tests.support.common import book, marks, note

LIST = "/admin/dbos_django/workflowstatus/"
OVERVIEW = f"{LIST}overview/"


class Refused(Exception):
    pass


@dbos.step(name="console.pay")
def pay(key):
    if not marks("mended"):
        raise Refused(f"no money for {key}")
    return f"paid {key}"


@dbos.workflow(name="console.sale")
def sale(key="a"):
    book(f"reserve {key}", f"reserved {key}")
    receipt = pay(key)
    note(f"ship {key}")
    return receipt


@dbos.workflow(name="console.saga")
def saga(wait=False):
    book("look")
    dbos.compensate(note, "undo")
    book("do")
    return dbos.recv("go") if wait else pay("saga")


@dbos.workflow(name="console.waiter")
def waiter(value=None):
    note("before", value)
    dbos.set_event("stage", value)
    dbos.write_stream("log", value)
    return dbos.recv("go")


@dbos.workflow(name="console.parent")
def parent(wait=True):
    child = waiter.using(id=f"{dbos.current().workflow_id}-child").start()
    return child.result() if wait else None


@dbos.workflow(name="console.family")
def family(generations):
    return family(generations - 1) if generations else pay("family")


@dbos.workflow(name="console.greet")
def greet(name: str, times: int = 1):
    """Greets somebody."""
    return " ".join([name] * times)


def ran(workflow, id, *args, **options):
    handle = workflow.using(id=id, **options).start(*args)
    testing.drain()
    return handle


def url(id, view="change", model=WorkflowStatus, **query):
    return links.url(admin.site, model, view, id, **query)


def staff(*codenames):
    user = User.objects.create_user(f"user{User.objects.count()}", is_staff=True)
    permissions = Permission.objects.filter(codename__in=codenames)
    assert len(permissions) == len(codenames)
    user.user_permissions.set(permissions)
    client = Client()
    client.force_login(user)
    return client


def text(response, id=None):
    """Returns the text of a page, or of the section with this id."""
    assert response.status_code == 200
    page = response.content.decode().partition('id="content"')[2]
    if id is not None:
        page = re.search(rf'<(\w+)[^>]* id="{id}".*?</\1>', page, re.DOTALL)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def link(response, words):
    found = re.search(rf'href="([^"]*)"[^>]*>{re.escape(words)}', response.content.decode())
    return html.unescape(found[1])


def listed(client, url=LIST, **query):
    return [row.pk for row in client.get(url, query or None).context["cl"].result_list]


def act(client, action, ids, url=LIST, across=False, **fields):
    """Picks an action in a list, and confirms it."""
    return confirm(client, ask(client, action, ids, url, across), url, **fields)


def ask(client, action, ids, url=LIST, across=False):
    form = {"action": action, "_selected_action": ids, "index": 0, "select_across": int(across)}
    return client.post(url, form)


def confirm(client, page, url, **fields):
    assert page.status_code == 200
    form = {}
    for tag in re.findall(r'<input type="hidden"[^>]*>', page.content.decode()):
        given = {key: html.unescape(value) for key, value in re.findall(r'(\w+)="([^"]*)"', tag)}
        form.setdefault(given["name"], []).append(given.get("value", ""))
    return client.post(url, form | fields)


def insist(client, page, url, **fields):
    """Confirms with changed fields, which shows the page again, and confirms that one."""
    return confirm(client, confirm(client, page, url, **fields), url, **fields)


def press(client, url, **fields):
    """Follows a button, and confirms."""
    return confirm(client, client.get(url), url, **fields)


def log():
    return list(LogEntry.objects.order_by("pk").values_list("object_id", "change_message"))
