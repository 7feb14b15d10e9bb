"""Makes the change that a form asks for at most once, however often the form is submitted.

A form carries a token with a random key. The change commits together with a ``Receipt`` for that
key, so a reload, a double click or the Back button finds the receipt and changes nothing.
To use it:

1. Begin the view with ``earlier_answer``, and return its response if there is one.
2. Put ``token(request)`` in a hidden input named ``once``, in a ``<form data-once>``.
3. Make the change through ``commit``. If that raises a ``WorkflowError``, nothing has changed, so
   show the form again with the error's text.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from uuid import UUID, uuid4

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.crypto import salted_hmac
from django.utils.translation import gettext as _

from ..errors import WorkflowError
from ..features.atomic import run_atomically
from ..formatting import DAY
from ..inspection import clock
from ..models import Receipt
from .base import ConsoleAdmin

FIELD = "once"
#: Receipts are kept for this long, so a page that is older cannot be confirmed.
_KEPT_MS = 30 * DAY
#: Two submissions that differ only in these fields ask for the same change.
_INCIDENTAL_FIELDS = {FIELD, "csrfmiddlewaretoken", "reason"}


class LookAgain(WorkflowError):
    """Nothing was changed, because the user has to see the page again first."""


class Answer(NamedTuple):
    """An answer is what the user is told after a change, and the page that they are sent to."""

    message: str
    url: str


class _Token(NamedTuple):
    """A token names one form, and says when it was last shown."""

    key: UUID
    shown_at: int


def _given_token(request: HttpRequest) -> _Token | None:
    """Reads the token. The script copies it into the page's address, so a GET can have one too."""
    given = request.POST if request.method == "POST" else request.GET
    key, _dot, shown_at = given.get(FIELD, "").partition(".")
    with suppress(ValueError):
        return _Token(UUID(key), int(shown_at[:15]))
    return None


def token(request: HttpRequest) -> str:
    """Returns the token for a form. A form that is shown again keeps its key until that is used."""
    given = _given_token(request)
    key = given.key if given and not Receipt.objects.filter(pk=given.key).exists() else uuid4()
    return f"{key.hex}.{clock.now()}"


def _digest(request: HttpRequest) -> str:
    given = [*request.GET.lists(), *request.POST.lists()]
    fields = sorted(item for item in given if item[0] not in _INCIDENTAL_FIELDS)
    return salted_hmac(__name__, json.dumps([request.path, fields]), algorithm="sha256").hexdigest()


def earlier_answer(admin: ConsoleAdmin, request: HttpRequest) -> HttpResponse | None:
    """Returns the response to a form that has been submitted before, and otherwise None."""
    given = _given_token(request)
    if given is None or (receipt := Receipt.objects.filter(pk=given.key).first()) is None:
        return None
    if request.method != "POST":
        # The user has come back to the form. A redirect would keep them from going further back.
        query = request.GET.copy()
        del query[FIELD]
        again = f"{request.path}?{query.urlencode()}"
        context = {"title": _("Already done"), "receipt": receipt, "again_url": again}
        return admin.page(request, "already_done.html", context)
    return _redirect(request, receipt, is_new=False) if receipt.digest == _digest(request) else None


def commit(request: HttpRequest, change: Callable[[], Answer]) -> HttpResponse:
    """Calls ``change`` in a transaction, unless the form has been submitted before.

    ``change`` is called again if the transaction has to be retried. A request without a token, as a
    script might send, counts as a new one each time.
    """
    given, digest = _given_token(request) or _Token(uuid4(), clock.now()), _digest(request)

    def work() -> tuple[Receipt, bool]:
        if earlier := _earlier_receipt(given, digest):
            return earlier, False
        message, url = change()
        now = clock.now()
        expired = Receipt.objects.filter(created_at__lt=now - _KEPT_MS)
        Receipt.objects.filter(pk__in=expired.select_for_update(skip_locked=True)[:100]).delete()
        fields = {"digest": digest, "message": message, "url": url, "created_at": now}
        return Receipt.objects.create(key=given.key, **fields), True

    # With these locks, a second request waits for the first to commit, and then sees its receipt.
    receipt, is_new = run_atomically(work, locks=[given.key.hex, digest])
    return _redirect(request, receipt, is_new=is_new)


def _earlier_receipt(given: _Token, digest: str) -> Receipt | None:
    """Returns the receipt of this very submission, or raises ``LookAgain`` for a doubtful one.

    It is doubtful if the form was used for another change, or if another tab or another user has
    made the same change since the form was shown.
    """
    own = Receipt.objects.filter(pk=given.key).first()
    if own is not None and own.digest == digest:
        return own
    if other := own or Receipt.objects.filter(digest=digest, created_at__gt=given.shown_at).first():
        raise LookAgain(
            _(
                "Nothing was changed, because this has been done since the page was shown: "
                "%(change)s Confirm again only if you want it done once more."
            )
            % {"change": other.message}
        )
    if given.shown_at < clock.now() - _KEPT_MS:
        raise LookAgain(_("Nothing was changed, because the page was too old. Confirm again."))
    return None


def _redirect(request: HttpRequest, receipt: Receipt, *, is_new: bool) -> HttpResponse:
    messages.success(request, receipt.message)
    if not is_new:
        messages.info(
            request, _("The form was sent more than once. The change was made only once.")
        )
    return HttpResponseRedirect(receipt.url)
