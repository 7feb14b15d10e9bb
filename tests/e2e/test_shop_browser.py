"""The shop's pages in Chromium, on a phone's screen and against a real worker."""

from playwright.sync_api import expect

from tests.admin.test_browser import chromium, page  # noqa: F401
from tests.support.shop import books, product  # noqa: F401


def test_an_order_is_placed_once_and_confirmed_after_a_sign_in(page, product):
    page.set_viewport_size({"width": 375, "height": 667})
    page.goto("/")
    place = page.get_by_role("button", name="Place order")
    page.get_by_label("Email").fill("ann@nowhere")
    place.click()
    expect(page.get_by_role("alert")).to_be_in_viewport()
    page.get_by_label("Email").fill("ann@example.com")
    place.dblclick()
    confirm = page.get_by_role("button", name="Confirm payment")
    expect(confirm).to_be_visible()

    admin = page.context.new_page()
    admin.goto("/admin/")
    admin.get_by_role("button", name="Log out").click()
    expect(admin.get_by_role("heading", name="Logged out")).to_be_visible()
    admin.goto("/admin/")
    admin.get_by_label("Username").fill("admin")
    admin.get_by_label("Password").fill("password")
    admin.get_by_role("button", name="Log in").click()
    expect(admin.get_by_role("button", name="Log out")).to_be_visible()
    admin.close()

    confirm.click()
    expect(page.locator("#status")).to_have_text("shipped")
    assert books() == ("shipped", 9, [False])
