"""Who may see and change what, and that users' text stays text."""

import copy
import os
import re
import subprocess
import sys

import django
import pytest
from django.contrib import admin
from django.contrib.auth.models import Permission
from django.test import Client
from django.urls import path, reverse
from django.utils.module_loading import import_string

import dbos_django as dbos
from dbos_django import admin as console
from dbos_django.models import QueueState, Schedule, Worker, WorkflowStatus
from project.urls import urlpatterns as shop_urls
from tests.support.admin import (
    LIST,
    OVERVIEW,
    act,
    link,
    listed,
    log,
    press,
    ran,
    sale,
    staff,
    text,
    url,
    waiter,
)
from tests.support.admin_changes import CHANGES, everything, fill_world
from tests.support.common import row

pytestmark = pytest.mark.django_db

VIEWS = ["view_workflowstatus", "view_queuestate", "view_schedule", "view_worker"]


@pytest.fixture
def world():
    fill_world()


def test_the_table_of_changes_is_complete():
    models = (WorkflowStatus, QueueState, Schedule, Worker)
    actions = {
        (m, action.name)
        for m in models
        for action in getattr(admin.site.get_model_admin(m), "action_classes", [])
    }
    assert actions == {(model, action) for model, _, action, _, _ in CHANGES}


@pytest.mark.parametrize(("model", "id", "action", "codename", "fields"), CHANGES)
def test_a_change_needs_its_permission_a_post_and_a_token(
    world, model, id, action, codename, fields
):
    ours = Permission.objects.filter(content_type__app_label="dbos_django")
    other = staff(*ours.exclude(codename=codename).values_list("codename", flat=True))
    allowed, button, before = staff(codename, *VIEWS), url(id, action, model), everything()
    form = {"post": "yes", **fields}
    action = form | {"action": action.replace("delete", "delete_selected"), "_selected_action": id}

    assert button not in other.get(url(id, model=model)).content.decode()
    assert other.get(button).status_code == other.post(button, form).status_code == 403
    for extra in ({}, {"index": 0}, {"select_across": 1}):
        other.post(url(None, "changelist", model), action | extra)
    assert allowed.get(button, form).status_code == 200
    tokenless = Client(enforce_csrf_checks=True)
    tokenless.cookies = allowed.cookies
    assert tokenless.post(button, form).status_code == 403
    assert Client().post(button, form).url.startswith("/admin/login/")
    assert everything() == before

    assert allowed.post(url(None, "changelist", model), action).status_code == 302
    assert [logged for logged, _ in log()] == [id]


def test_not_even_a_superuser_has_djangos_own_forms(world, admin_client):
    before = everything()
    for model, id in [
        (WorkflowStatus, "live"),
        (QueueState, "mail"),
        (Schedule, "on"),
        (Worker, "one"),
    ]:
        assert admin_client.post(url(id, model=model), {"paused": "on"}).status_code == 403
        added = admin_client.post(url(None, "add", model), {"name": "x"})
        assert added.status_code == (200 if model is Schedule else 403)  # Its own first page.
        if model not in (WorkflowStatus, Schedule):
            assert admin_client.post(url(id, "delete", model), {"post": "yes"}).status_code == 403
            form = {"action": "delete_selected", "_selected_action": id, "post": "yes"}
            admin_client.post(url(None, "changelist", model), form)
    assert everything() == before


def test_each_page_needs_its_view_permission(world):
    nobody, viewer = staff("cancel_workflow", "view_payloads"), staff(*VIEWS)
    pages = [OVERVIEW, url("live", "history")]
    for model, id in [
        (WorkflowStatus, "live"),
        (QueueState, "mail"),
        (Schedule, "on"),
        (Worker, "one"),
    ]:
        pages += [url(None, "changelist", model), url(id, model=model)]
    for page in pages:
        assert nobody.get(page).status_code == 403
        assert "SECRET" not in text(viewer.get(page))
    for page in (url("live", "cancel"), url("live", "download"), url("missing")):
        assert nobody.get(page).status_code == 403


def test_payloads_need_a_permission_of_their_own(world):
    viewer = staff("view_workflowstatus", "fork_workflow")
    reader = staff("view_workflowstatus", "view_payloads")
    # The input, a step's result, an event, a stream's value and a message.
    assert text(reader.get(url("live"))).count("SECRET") >= 5
    assert "no money for SECRET" in text(reader.get(url("failed")))
    for page in (url("live"), url("failed"), url("failed", "fork")):
        assert b"SECRET" not in viewer.get(page).content
    assert "Failed with Refused in the step console.pay" in text(viewer.get(url("failed")))
    for view in ("payload", "download"):
        assert viewer.get(url("failed", view)).status_code == 403
        assert b"SECRET" in reader.get(url("failed", view)).content
    for lookup in ("input_rows__inputs__contains", "steps__output__contains", "context__contains"):
        assert viewer.get(LIST, {lookup: "SECRET"}).status_code == 400


@pytest.mark.parametrize(
    "id",
    [
        "a/b/change",
        "two words ",
        "注文/١٢٣?x=1#y",
        "50%_2F",
        "..",
        ".",
        "overview",
        "add",
        "<b>&\"'",
    ],
)
def test_any_id_has_a_page_a_history_and_buttons(admin_client, id):
    ran(waiter, id)
    page = admin_client.get(link(admin_client.get(LIST), '<span class="dbos-id"'))
    assert page.context["original"].pk == id
    assert listed(admin_client, q=id) == [id]
    assert press(admin_client, link(page, "Cancel")).url == url(id)
    act(admin_client, "resume", [id])
    assert log() == [(id, "Cancelled."), (id, "Resumed.")]
    assert "Resumed." in text(admin_client.get(link(admin_client.get(url(id)), "History")))


def test_users_text_stays_text(admin_client):
    markup = '"><i class=injected>'
    dbos.queues.create(markup)
    dbos.schedules.create(markup, dbos.named(markup), "0 6 * * *")
    options = {"attributes": {markup: markup}, "queue": markup, "partition": markup}
    ran(waiter, markup, markup, **options), ran(sale, f"{markup}2", markup, **options)
    dbos.named(markup).using(queue=markup).start()
    press(admin_client, url(markup, "send"), topic=markup, message="1", reason=markup)
    WorkflowStatus.objects.update(
        application_version=markup, subjects=[markup], error_type=markup, failed_step=markup
    )
    row(markup).steps.update(function_name=markup)
    Worker.objects.create(
        id=markup, host=markup, pid=1, queues=[markup], workflow_names=[markup], concurrency=1,
        lease_ms=99_999, application_version=markup,
    )  # fmt: skip
    pages = [OVERVIEW, url(f"{markup}2"), url(f"{markup}2", "payload"), url(markup, "fork")]
    pages += [url(None, "changelist", q=markup, error_type=markup, attribute=markup)]
    for model in (WorkflowStatus, QueueState, Schedule, Worker):
        pages += [url(None, "changelist", model), url(markup, model=model)]
    for page in pages:
        content = admin_client.get(page).content.decode()
        assert "&lt;i class=injected" in content, page
        assert "<i class=injected" not in content, page
    attachment = admin_client.get(url(markup, "download"))["Content-Disposition"]
    assert attachment == 'attachment; filename="i-classinjected.json"'


def test_a_subclass_decides_about_single_workflows(world, admin_client, monkeypatch):
    def only_live(self, request, obj=None):
        return obj is None or obj.pk == "live"

    monkeypatch.setattr(console.WorkflowAdmin, "has_cancel_permission", only_live)
    form = {"action": "cancel", "_selected_action": ["live", "delayed"], "post": "yes"}
    assert admin_client.post(LIST, form).status_code == 403
    assert admin_client.post(url("delayed", "cancel"), form).status_code == 403
    press(admin_client, url("live", "cancel"))
    assert log() == [("live", "Cancelled.")]


@pytest.mark.skipif(django.VERSION < (6, 1), reason="The admin has nonces from Django 6.1 on.")
def test_scripts_and_style_sheets_carry_djangos_nonce(world, admin_client, settings):
    settings.MIDDLEWARE = [
        "django.middleware.csp.ContentSecurityPolicyMiddleware",
        *settings.MIDDLEWARE,
    ]
    settings.SECURE_CSP = {"default-src": [import_string("django.utils.csp.CSP").NONCE]}
    templates = copy.deepcopy(settings.TEMPLATES)
    templates[0]["OPTIONS"]["context_processors"].append("django.template.context_processors.csp")
    settings.TEMPLATES = templates
    for page in (OVERVIEW, LIST, url("live")):
        response = admin_client.get(page)
        nonce = re.search("'nonce-(.*?)'", response["Content-Security-Policy"])[1]
        tags = re.findall("<(?:script|link) [^>]*console[^>]*>", response.content.decode())
        assert [f'nonce="{nonce}"' in tag for tag in tags] == [True, True]


site = admin.AdminSite(name="ops")
site.add_action(lambda modeladmin, request, rows: rows.update(priority=9), "meddle")
console.register(site)
urlpatterns = [path("ops/", site.urls), *shop_urls]


@pytest.mark.urls(__name__)
def test_on_a_custom_site_every_link_stays_there(world, admin_client):
    base = reverse("ops:dbos_django_workflowstatus_changelist")
    pages = ["", "overview/", "failed/change/", "failed/fork/"]
    pages = [base + page for page in pages] + ["/ops/dbos_django/"]
    pages += [f"/ops/dbos_django/{page}" for page in ("queuestate/", "schedule/on/change/")]
    for page in pages:
        content = admin_client.get(page).content.decode()
        assert f'href="{base}overview/"' in content
        assert '"/admin/' not in content, page
    assert press(admin_client, f"{base}failed/fork/").url.startswith(base)
    staff(*VIEWS).post(base, {"action": "meddle", "_selected_action": "live"})
    assert row("live").priority == 0


def test_a_project_without_the_admin_can_use_templates():
    script = """if True:
        import django, django.conf, django.template
        django.conf.settings.configure(
            INSTALLED_APPS=["dbos_django"],
            TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
        )
        django.setup()
        print(django.template.Template("{{ 1 }}").render(django.template.Context()))
    """
    environment = {key: value for key, value in os.environ.items() if "DJANGO" not in key}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"1\n"
