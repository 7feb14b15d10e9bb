import pytest
from django.contrib.auth.models import Group, User


@pytest.fixture(autouse=True)
def _site(settings, tmp_path):
    settings.ROOT_URLCONF = "tests.inbox.urls"
    settings.MEDIA_ROOT = tmp_path / "media"


@pytest.fixture
def reviewers(db):
    return Group.objects.create(name="reviewers")


def person(name, *groups, **fields):
    user = User.objects.create_user(name, f"{name}@example.com", **fields)
    user.groups.set(groups)
    return user


@pytest.fixture
def ann(reviewers):
    return person("ann", reviewers, is_staff=True)


@pytest.fixture
def bob(reviewers):
    return person("bob", reviewers)


@pytest.fixture
def eve(db):
    """She is staff, and in no group."""
    return person("eve", is_staff=True)
