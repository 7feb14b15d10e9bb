"""Computes a hash of the code that this process runs, to tell whether a deploy has changed it.

A blocked workflow records the digest of each worker that has failed on it, and a worker with a
different digest tries it again. A digest that changes needlessly costs one more try, whereas one
that misses a fix leaves workflows blocked. So it covers whatever a fix could change: the project's
source files, the installed packages, the settings, and the names of the environment variables.
"""

import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from . import definitions
from .fingerprints import sketch


def code_digest() -> str:
    parts = [_digest_of_files(), *sorted(os.environ), *_settings(), *sorted(_functions())]
    return blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def _definitions() -> list[definitions.Function]:
    steps = [step for named in list(definitions.steps.values()) for step in named.values()]
    return [*definitions.workflows.values(), *steps]


def _functions() -> Iterator[str]:
    """Describes each workflow and step, since a feature flag can change which are defined."""
    for definition in _definitions():
        code = getattr(definition.fn, "__code__", None)
        yield f"{definition.name} {code and (code.co_firstlineno, code.co_names, code.co_code)}"


def _settings() -> Iterator[str]:
    with warnings.catch_warnings(action="ignore"):  # Reading a deprecated setting warns.
        for name in sorted(set(filter(str.isupper, dir(settings)))):
            with suppress(AttributeError, ImproperlyConfigured):
                yield f"{name} {sketch(getattr(settings, name))}"


@cache
def _digest_of_files() -> str:
    """Hashes whole packages, not only loaded modules, since a step may import one as it runs."""
    digest = blake2b()
    for package in sorted(_own_packages()):
        for path in _source_files(package):
            with suppress(OSError):
                digest.update(path.read_bytes())
    # The name of a dist-info folder contains the version of its package.
    installed = {found.name for folder in sys.path for found in Path(folder).glob("*.dist-info")}
    digest.update(ascii(sorted(installed)).encode())
    return digest.hexdigest()


def _own_packages() -> Iterator[Path]:
    """Yields each loaded top-level package that is not a library, or defines workflows or steps."""
    defining = {definition.origin.partition(".")[0] for definition in _definitions()}
    standard_library = sysconfig.get_path("stdlib")
    for name, module in list(sys.modules.items()):
        if "." in name or name.startswith("__"):
            continue
        namespace = getattr(module, "__dict__", {})
        for location in filter(None, namespace.get("__path__") or [namespace.get("__file__")]):
            is_library = location.startswith(standard_library) or "-packages" in location
            if name in defining or not is_library:
                yield Path(location)


def _source_files(package: Path) -> Iterator[Path]:
    if package.is_file():
        yield package
    for folder, subfolders, names in os.walk(package):
        sources = sorted(name for name in names if name.endswith(".py"))
        # Do not descend below a folder with no Python files. It may hold uploads or a virtual
        # environment.
        subfolders[:] = sorted(subfolders) if sources or Path(folder) == package else []
        yield from (Path(folder, name) for name in sources)
