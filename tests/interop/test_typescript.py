"""The stock TypeScript client. Set DBOS_NODE_MODULES to a folder that has @dbos-inc/dbos-sdk."""

import os
import subprocess
from pathlib import Path
from urllib.parse import quote

import pytest
from django.db import connection

from tests.support.common import marks, wait_until
from tests.support.interop import schema  # noqa: F401
from tests.support.programs import missing, need

MODULES = os.environ.get("DBOS_NODE_MODULES")


@pytest.fixture
def node():
    program = need("node")
    if not (MODULES and Path(MODULES, "@dbos-inc/dbos-sdk").is_dir()):
        missing("DBOS_NODE_MODULES to name a folder that has @dbos-inc/dbos-sdk")
    return program


@pytest.mark.usefixtures("schema")
def test_the_typescript_client(node, worker):
    # Node wants a socket's folder in the place of the host.
    given = {key: quote(str(value), safe="") for key, value in connection.settings_dict.items()}
    url = "postgresql://{USER}:{PASSWORD}@{HOST}:{PORT}/{NAME}".format(**given)
    subprocess.run(
        [node, Path(__file__).with_name("interop_client.cjs")],
        env=os.environ | {"NODE_PATH": MODULES, "DATABASE_URL": url},
        check=True,
        timeout=60,
    )
    assert len(marks("price")) == len(marks("undone")) == 1
    # The third comes from the rewind, which older clients do not have.
    assert marks("types") in ([["int", "Decimal"]] * 2, [["int", "Decimal"]] * 3)
    wait_until(lambda: marks("cancelled") == ["listen", "root", "child"])
