"""Identifies assignees, and decides whether a user is one.

Users and groups may be in another database than the assignments, so there are no foreign keys to
them. An assignment has a list of *keys*, such as ``user:7`` and ``group:2``. It stores no names,
and a group's members are looked up each time that they matter.
"""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from django.contrib.auth import get_user_model
from django.contrib.auth.models import Group
from django.db import router
from django.db.models import Model, QuerySet
from django.utils.translation import gettext as _

from .. import arguments, context
from ..errors import InvalidArgument, UsageError
from ..serialization.references import is_saved

#: A user, a group, a group's name, or several of them.
To: TypeAlias = Model | str | Iterable[Model | str]

MAX_ASSIGNEES = 1000
_TENANT_HOOK = "dbos_django.contrib.tenants.Schema"


class UnknownAssignee(InvalidArgument, UsageError):
    """No group has the name. Like a bug, this blocks a workflow that has compensations."""


def _users() -> QuerySet[Any]:
    # A replica could still show a membership that has been taken away.
    model = get_user_model()
    return model._base_manager.using(router.db_for_write(model))


def _groups() -> QuerySet[Group]:
    return Group.objects.using(router.db_for_write(Group))


def _has_groups() -> bool:
    return hasattr(get_user_model(), "groups")


def user_key(user: Any) -> str:
    return f"user:{get_user_model()._meta.pk.to_python(user.pk)}"


def _primary_keys(keys: Iterable[str], kind: str) -> list[str]:
    return [key.partition(":")[2] for key in keys if key.startswith(f"{kind}:")]


def tenant(captured: str | None) -> str:
    """Returns the django-tenants schema in a captured context. A key is valid only within one."""
    return str(context.decode(captured).get(_TENANT_HOOK, "")) if captured else ""


def current_tenant() -> str:
    hook = context.hooks().get(_TENANT_HOOK)
    return str(hook.capture()) if hook else ""


def checked(to: To) -> list[Model | str]:
    """Validates the argument ``to`` without a query, and returns it as a list."""
    is_many = isinstance(to, Iterable) and not isinstance(to, Model | str)
    given: list[Any] = list(to) if is_many else [to]  # type: ignore[arg-type]
    if not 1 <= len(given) <= MAX_ASSIGNEES:
        raise InvalidArgument(
            f"to= takes from 1 to {MAX_ASSIGNEES:,} users or groups, not {len(given):,}."
        )
    for each in given:
        if isinstance(each, str):
            arguments.name(each, "group's name")
        elif not isinstance(each, get_user_model() | Group) or not is_saved(each):
            raise InvalidArgument(
                "to= takes a saved user, a group, a group's name or a list of them, not "
                f"{arguments.shown(each)}."
            )
        if isinstance(each, str | Group) and not _has_groups():
            raise InvalidArgument(f"{get_user_model().__name__} has no groups. Assign to users.")
    return given


def resolve(assignees: list[Model | str]) -> list[str]:
    """Returns the keys of checked assignees. It looks up the groups that are given by name."""
    names = [each for each in assignees if isinstance(each, str)]
    by_name = dict(_groups().filter(name__in=names).values_list("name", "pk"))
    keys = []
    for each in assignees:
        if not isinstance(each, str):
            keys.append(f"group:{each.pk}" if isinstance(each, Group) else user_key(each))
        elif each in by_name:
            keys.append(f"group:{by_name[each]}")
        else:
            raise UnknownAssignee(
                f"There is no group with the name {each!r}. Create it, and retry the workflow."
            )
    return list(dict.fromkeys(keys))


def active_user(key: str) -> Any:
    """Loads a user. Returns None if they have been deleted or are not active."""
    user = _users().filter(pk__in=_primary_keys([key], "user")).first()
    return user if user is not None and user.is_active else None


def as_of_now(user: Any) -> Any:
    """Loads a user again, because the caller's instance may be old. Returns None as above."""
    is_user = isinstance(user, get_user_model()) and user.pk is not None
    return active_user(user_key(user)) if is_user else None


def keys_of(user: Any) -> list[str]:
    """Returns the keys that stand for an active user: their own, and those of their groups."""
    if user is None:
        return []
    groups = user.groups.using(router.db_for_write(Group)) if _has_groups() else None
    ids = [] if groups is None else groups.values_list("pk", flat=True)
    return [user_key(user), *(f"group:{id}" for id in ids)]


def members(keys: list[str]) -> Iterator[Any]:
    """Yields each active user that the keys stand for, once."""
    users = _users().filter(pk__in=_primary_keys(keys, "user"))
    if groups := _primary_keys(keys, "group"):
        users |= _users().filter(pk__in=_users().filter(groups__in=groups).values("pk"))
    return (user for user in users.order_by("pk").iterator() if user.is_active)


def load(keys: Iterable[str]) -> dict[str, Model]:
    """Returns the users and the groups that still exist, by their keys."""
    keys = set(keys)
    users = _users().filter(pk__in=_primary_keys(keys, "user"))
    groups = _groups().filter(pk__in=_primary_keys(keys, "group"))
    return {user_key(user): user for user in users} | {f"group:{g.pk}": g for g in groups}


def names(keys: Iterable[str]) -> dict[str, str]:
    """Returns what to call each key on a page."""
    keys = set(keys)
    gone = {
        key: _("a deleted user") if key.startswith("user:") else _("a deleted group")
        for key in keys
    }
    return gone | {key: str(found) for key, found in load(keys).items()}


def by_name(name: str) -> Model | None:
    """Finds an active user by the name that they log in with."""
    user = _users().filter(**{get_user_model().USERNAME_FIELD: name}).first()
    return user if user is not None and user.is_active else None


def group_choices() -> QuerySet[Group]:
    return _groups().order_by("name") if _has_groups() else _groups().none()
