from decimal import Decimal
from html import unescape
from uuid import uuid4

import pytest
from django.contrib.auth.models import Permission
from django.core.files.uploadedfile import SimpleUploadedFile
from django.template import Context, Template
from django.test import Client
from django.utils.html import strip_tags

import dbos_django as dbos
from dbos_django import inbox, testing
from project.models import Order, Product
from tests.support.admin import url
from tests.support.inbox import YES, prove, review, titles, waiting

pytestmark = pytest.mark.django_db

ADMIN = "/admin/dbos_inbox/assignment/"
HOSTILE = "<script>alert(1)</script> 100%s {{x}}"


def text(response):
    return " ".join(unescape(strip_tags(response.content.decode())).split())


def browser(user, *permissions):
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    client = Client()
    client.force_login(user)
    return client


@pytest.mark.parametrize("root", [ADMIN, "/tasks/"])
def test_listing_and_answering(root, ann, bob, eve):
    bob.is_staff = root == ADMIN
    bob.save()
    handle = waiting(review, "reviewers", HOSTILE, description=HOSTILE)
    page = f"{root}{inbox.for_user(ann).get().pk}/"
    anns, bobs, eves = browser(ann), browser(bob), browser(eve)
    for response in (anns.get(root), anns.get(page)):
        assert HOSTILE in text(response)
        assert b"<script>alert" not in response.content

    assert "Nothing is waiting" in text(eves.get(root))
    for response in (eves.get(page), eves.post(page, YES), anns.get(f"{root}{uuid4()}/")):
        assert response.status_code == 404
        assert b"alert(1)" not in response.content
    assert Client().post(page, YES).status_code == 302

    invalid = anns.post(page, {"note": "kept"})
    assert "This field is required" in text(invalid)
    assert b'value="kept"' in invalid.content
    done = anns.post(f"{page}?next=https://elsewhere.example/", YES, follow=True)
    assert done.redirect_chain == [(root, 302)]
    assert "Thank you" in text(done)
    assert "Your first answer" in text(anns.post(page, {"verdict": "no"}, follow=True))
    late = text(bobs.post(page, {"verdict": "no"}))
    assert "ann has already answered this. Your answer has not been recorded." in late
    testing.drain()
    assert handle.result().data["verdict"] == "yes"


def test_an_upload_through_the_page(bob):
    handle = waiting(prove)
    page, client = f"/tasks/{inbox.for_user(bob).get().pk}/", browser(bob)
    assert b"multipart/form-data" in client.get(page).content
    client.post(page, {"amount": 1, "scan": SimpleUploadedFile("a.pdf", b"pdf")})
    testing.drain()
    with handle.result().data["scan"] as file:
        assert file.read() == b"pdf"


def test_the_count_and_the_subjects_page(ann, eve):
    product = Product.objects.create(name="Mug", price=Decimal(20), stock=5)
    order = Order.objects.create(customer=uuid4(), product=product, total=20)
    handle = waiting(review.using(subject=order), "reviewers", "About the order")
    waiting()
    page = f"/admin/shop/order/{order.pk}/change/"
    anns = browser(ann, "view_order")
    assert "Waiting for me (2)" in text(anns.get("/admin/"))
    counted = Template("{% load dbos_inbox %}{% waiting_count user %}")
    assert counted.render(Context({"user": ann})) == "2"
    panel = text(anns.get(page))
    assert "About the order" in panel
    assert "Review it" not in panel
    assert f"Order {order.pk}" in text(anns.get(f"{ADMIN}{inbox.for_user(ann).first().pk}/"))

    eves = browser(eve, "view_order", "view_workflowstatus")
    assert "About the order" not in text(eves.get(page)) + text(eves.get(url(handle.id)))
    assert "Waiting for a person to answer a form" in text(eves.get(url(handle.id)))
    assert "About the order" in text(browser(ann, "view_workflowstatus").get(url(handle.id)))


def test_reassigning_needs_its_permission_and_leaves_a_record(ann, bob, eve):
    handle = waiting()
    id = inbox.for_user(ann).get().pk
    page = f"{ADMIN}{id}/reassign/"
    for response in (browser(ann).get(f"{ADMIN}all/"), browser(ann).post(page, {"users": "ann"})):
        assert response.status_code == 403

    client = browser(eve, "reassign_assignment")
    assert "Review it" in text(client.get(f"{ADMIN}all/"))
    assert client.get(f"{ADMIN}{id}/").status_code == 404
    assert "No active user is called zed" in text(client.post(page, {"users": "bob, zed"}))
    assert "at least one" in text(client.post(page, {}))
    client.post(page, {"users": "bob"})
    assert (titles(ann), titles(bob)) == ([], ["Review it"])
    assert "Reassigned from reviewers" in text(client.get(page))
    dbos.cancel(handle)
    assert "no longer needed" in text(client.post(page, {"users": "ann"}, follow=True))


def test_a_long_list_has_pages(ann, monkeypatch, django_assert_max_num_queries):
    monkeypatch.setattr("dbos_django.inbox.pages.PAGE_SIZE", 2)
    review.start_many([(ann, f"Number {n}") for n in range(3)])
    testing.drain()
    client = browser(ann)
    with django_assert_max_num_queries(12):
        first = text(client.get("/tasks/?page=nonsense"))
    assert "Page 1 of 2" in first
    assert "Number 2" in text(client.get("/tasks/?page=2"))


def test_a_functions_page_says_that_its_workflows_wait_for_a_person(admin_client, ann):
    waiting(review, "reviewers", "Order 7")
    page = admin_client.get(url(None, "function", name=review.name))
    assert "Waiting for a person to answer a form" in text(page)
