"""Stores which form an assignment has, and builds that form again in a web process."""

import inspect
from typing import Any

from django import forms

from .. import arguments, serialization
from ..errors import CodeChanged, InvalidArgument, UsageError
from ..serialization import classes, imports, instances

_RESERVED = ("data", "files")


def check(form: object, kwargs: dict[str, Any]) -> None:
    """Raises unless another process could find the class and call it with these arguments."""
    if not (isinstance(form, type) and issubclass(form, forms.BaseForm)):
        raise InvalidArgument(
            f"assign() takes a form's class, not {arguments.shown(form)}. To give the form "
            "arguments, pass initial= or form_kwargs=."
        )
    if not classes.is_findable(form):
        raise UsageError(
            f"The form {form.__qualname__} is not at the top of its module, so a web process could "
            "not find it. Define it there, and pass what varies in form_kwargs=."
        )
    if any(name in kwargs for name in _RESERVED):
        raise InvalidArgument("form_kwargs= cannot hold data or files. Pass initial= instead.")
    try:
        inspect.signature(form).bind(**_with_user(form, kwargs, None), data=None, files=None)
    except TypeError as error:
        raise UsageError(
            f"The form {form.__qualname__} does not fit its form_kwargs=: {error}."
        ) from None


def _with_user(form: type[forms.BaseForm], kwargs: dict[str, Any], user: Any) -> dict[str, Any]:
    """A form with a parameter ``user`` gets whoever is answering, unless the body gave one."""
    return {"user": user} | kwargs if "user" in inspect.signature(form).parameters else kwargs


def path_of(form: type[forms.BaseForm]) -> str:
    """Returns the class's name, with the signature that allows its module to be imported."""
    return f"{classes.name_of(form)} {imports.sign(form.__module__) or ''}"


def find(path: str) -> type[forms.BaseForm]:
    """Does the reverse of ``path_of``, or raises ``CodeChanged``."""
    name, _, signature = path.partition(" ")
    form = classes.load(name, signature)
    if form is None or not issubclass(form, forms.BaseForm):
        raise CodeChanged(f"The form {name} is not in this version of the code.")
    return form


def has_file_fields(form: type[forms.BaseForm]) -> bool:
    fields = getattr(form, "base_fields", {}).values()
    return any(isinstance(field, forms.FileField) for field in fields)


def build(
    path: str, kwargs: dict[str, Any], user: Any, data: Any = None, files: Any = None
) -> forms.BaseForm:
    """Makes the form. The model instances among its arguments are loaded afresh."""
    form = find(path)
    if rows := instances.rows_in(kwargs):
        kwargs = instances.replace(kwargs, instances.load(rows, must_exist=True))
    return form(**_with_user(form, kwargs, user), data=data, files=files)


def dump_details(description: str, kwargs: dict[str, Any]) -> serialization.Payload:
    return serialization.dump({"description": description, "form_kwargs": kwargs})
