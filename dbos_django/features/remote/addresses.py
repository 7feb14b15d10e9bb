"""Says where a DBOS application's tables are, and which workflow in them is meant."""

import re
from dataclasses import dataclass
from typing import Self

from ... import arguments
from ...conf import config
from ...errors import InvalidArgument


@dataclass(frozen=True)
class System:
    """A system is the schema in which a DBOS application keeps its workflows."""

    #: A key of ``DATABASES``.
    database: str
    schema: str

    @classmethod
    def at(cls, schema: str, database: str | None) -> Self:
        """Checks the two names. None stands for the engine's own database."""
        # The schema's name is written into SQL, so it may hold nothing that means something there.
        if not re.fullmatch(r"(?=.{1,63}$)\w+(-\w+)*", arguments.name(schema, "schema"), re.ASCII):
            raise InvalidArgument(
                f"The schema {schema!r} must have at most 63 letters, digits, underscores and "
                "single hyphens."
            )
        return cls(arguments.optional_name(database, "database") or config().database, schema)

    @property
    def is_local(self) -> bool:
        """Whether it is in the engine's database, and so can share the engine's transactions."""
        return self.database == config().database

    def __str__(self) -> str:
        return f"the schema {self.schema!r} of the database {self.database!r}"


class RemoteId(str):
    """The id of a workflow of a DBOS application, together with its system.

    Its text, such as ``remote:billing/dbos/order-7``, stands wherever the engine stores or shows
    the id of an awaited workflow. So it is never taken for a workflow of ours with the same id.
    """

    __slots__ = ("bare", "system")
    system: System
    #: The id as the application knows it.
    bare: str

    def __new__(cls, system: System, bare: str) -> Self:
        self = super().__new__(cls, f"remote:{system.database}/{system.schema}/{bare}")
        self.system, self.bare = system, bare
        return self

    @classmethod
    def of(cls, handle: arguments.RemoteReference) -> Self:
        return cls(System.at(handle.schema, handle.database), handle.id)


def id_of(given: object) -> str:
    """Does the same as ``arguments.workflow_id``, for a call that also takes remote handles."""
    if isinstance(given, arguments.RemoteReference):
        return RemoteId.of(given)
    return arguments.workflow_id(given)
