"""Imports the module of a stored class, but only if this project is the one that stored it.

Other clients can write to the tables, and an import runs code. So each class is stored with a
signature of its module's name, made with ``SECRET_KEY``, and a module is imported only if its
signature is valid.
"""

import importlib
from contextvars import Context
from functools import lru_cache

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.crypto import constant_time_compare, salted_hmac

from ..errors import CodeChanged
from .formats import explain


@lru_cache(maxsize=4096)
def _signature(module: str, secret: str | bytes) -> str:
    return salted_hmac("dbos_django.import", module, secret, algorithm="sha256").hexdigest()[:24]


def _secrets() -> list[str | bytes]:
    try:
        return [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS]
    except ImproperlyConfigured:
        return []


def sign(module: str) -> str | None:
    """Returns the signature for a module's name.

    It returns None for ``builtins``, which is always loaded, and for a ``__main__`` script, which
    an import would run.
    """
    if module == "builtins" or module.rpartition(".")[2] == "__main__":
        return None
    return next((_signature(module, secret) for secret in _secrets()), None)


def import_if_signed(module: str, signature: object) -> None:
    if not isinstance(signature, str) or not any(
        constant_time_compare(signature, _signature(module, secret)) for secret in _secrets()
    ):
        return
    try:
        # Import in an empty context, because the module's code is not part of the workflow that is
        # reading the value.
        Context().run(importlib.import_module, module)
    except (Exception, SystemExit) as exc:
        raise CodeChanged(
            f"The stored value needs the module {module}, which cannot be imported "
            f"({explain(exc)}). If it was moved or renamed, keep the old name as an alias."
        ) from exc
