"""``runworkflows`` for the fault suite, which can take the fence out of its own process."""

import gc
import re
import sys

import django
from django.core.management import execute_from_command_line

from dbos_django.store import fence
from dbos_django.store.db import Statement


def remove_fence():
    """Leaves each fenced statement finding its row by the workflow's id alone."""
    check = (
        re.escape(fence.owned_by("ID", "OWNER")).replace("ID", r"(\S+)").replace("OWNER", r"\S+")
    )
    statements = [
        found
        for found in gc.get_objects()
        if type(found) is Statement and re.search(check, found.text)
    ]
    assert statements, "No statement has the fence."
    for statement in statements:
        statement.__init__(statement.name, re.sub(check, r"w.workflow_uuid = \1", statement.text))


if __name__ == "__main__":
    django.setup()
    arguments = sys.argv[1:]
    if "--without-fence" in arguments:
        arguments.remove("--without-fence")
        remove_fence()
    execute_from_command_line(["manage.py", "runworkflows", *arguments])
