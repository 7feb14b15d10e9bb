"""Keeps the files that come with an answer, in Django's storage.

A storage has no transactions, so a file could be written by an answer that never commits. Such a
file must still be found. So a *folder* with a random name is recorded for the assignment, and its
files are numbered from 0. The next answer replaces them, and ``tidying`` deletes them once the
workflow is gone. Neither the random name nor a link to a file is ever put on a page.
"""

import itertools
from collections.abc import Iterable
from typing import IO, Any, Self

from django.conf import settings
from django.core.files import File
from django.core.files.storage import Storage, default_storage, storages
from django.core.files.uploadedfile import UploadedFile
from django.db.models import QuerySet
from django.db.models.fields.files import FieldFile

from ..serialization import register_type

#: The key in ``STORAGES`` that a project can set to keep these files apart.
STORAGE_ALIAS = "dbos_inbox"


def storage() -> Storage:
    return storages[STORAGE_ALIAS] if STORAGE_ALIAS in settings.STORAGES else default_storage


class Upload(File):  # type: ignore[type-arg]
    """An uploaded file. Read it in a step, or assign it to a ``FileField``, which copies it."""

    def __init__(self, name: str, size: int, content_type: str | None, storage_name: str) -> None:
        #: ``name`` and ``content_type`` are what the browser has sent.
        self.name, self.size, self.content_type = name, size, content_type
        self.storage_name = storage_name
        self._file: Any = None

    @property
    def file(self) -> IO[bytes]:  # type: ignore[override]
        if self.closed:
            self._file = storage().open(self.storage_name, "rb")
        file: IO[bytes] = self._file
        return file

    @property
    def closed(self) -> bool:
        return self._file is None or bool(self._file.closed)

    def open(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Self:
        if mode not in (None, "rb"):
            raise ValueError(f"An upload can only be opened with the mode 'rb', not {mode!r}.")
        self.seek(0)
        return self

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Upload) and other.storage_name == self.storage_name

    def __hash__(self) -> int:
        return hash(self.storage_name)


register_type(
    Upload,
    "dbos_django.inbox.Upload",
    encode=lambda upload: [upload.name, upload.size, upload.content_type, upload.storage_name],
    decode=lambda fields: Upload(*fields),
)


def storable(value: Any, files: list[tuple[Upload, "UploadedFile[bytes]"]]) -> Any:
    """Returns cleaned data in a form that can be stored, and appends its files to ``files``."""
    if isinstance(value, UploadedFile):
        files.append((Upload(value.name or "", value.size or 0, value.content_type, ""), value))
        return files[-1][0]
    if isinstance(value, FieldFile):  # A ModelForm gives the old file if there is no new one.
        return None
    if isinstance(value, QuerySet):
        return list(value)
    if type(value) in (list, tuple):
        return type(value)(storable(item, files) for item in value)
    if type(value) is dict:
        return {key: storable(item, files) for key, item in value.items()}
    return value


def _name(folder: str, number: int) -> str:
    # With no extension, no web server would take the file for a page or a script.
    return f"dbos-inbox/{folder}-{number}"


def save(folder: str, files: list[tuple[Upload, "UploadedFile[bytes]"]]) -> None:
    """Writes the files, and tells each ``Upload`` where it is."""
    for number, (upload, content) in enumerate(files):
        upload.storage_name = storage().save(_name(folder, number), content)


def clear(folder: str, known: Iterable[str] = ()) -> None:
    """Deletes a folder's files. ``known`` has the names that the storage chose, if it did."""
    numbered = itertools.takewhile(storage().exists, (_name(folder, n) for n in itertools.count()))
    # The last goes first, so that a crash leaves no gap in the numbers.
    for name in reversed(dict.fromkeys([*numbered, *filter(None, known)])):
        storage().delete(name)
