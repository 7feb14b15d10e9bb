import django

django.setup()

from django.core import mail  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.test.utils import setup_test_environment  # noqa: E402
from django.urls import include, path  # noqa: E402

from dbos_django.inbox.testing import answer  # noqa: E402
from tests.inbox.split_site.models import Member  # noqa: E402
from tests.support.inbox import YES, review, titles, waiting  # noqa: E402

urlpatterns = [path("todo/", include("dbos_django.inbox.urls"))]

if __name__ == "__main__":
    setup_test_environment()
    call_command("migrate", run_syncdb=True, verbosity=0)
    for app in ("dbos_django", "dbos_inbox"):
        call_command("migrate", app, database="engine", verbosity=0)
    ann, bob = (Member.objects.create(address=f"{name}@example.com") for name in ("ann", "bob"))
    handle = waiting(review, ann)
    assert (titles(ann), titles(bob)) == (["Review it"], [])
    assert "https://split.example/todo/" in mail.outbox[0].body
    assert answer(ann, YES).outcome() == "ann@example.com has already answered this."
    print(handle.result().user.address)
