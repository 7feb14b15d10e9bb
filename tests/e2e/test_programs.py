"""A test whose program is missing is skipped, except under CI."""

import pytest

from tests.support.programs import need


@pytest.fixture(autouse=True)
def _empty_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("DBOS_REQUIRE_PROGRAMS", raising=False)


def test_a_program_on_the_path_is_found(tmp_path):
    (tmp_path / "pgbouncer").touch(0o755)
    assert need("pgbouncer") == str(tmp_path / "pgbouncer")


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_a_missing_program_skips_unless_it_is_required(monkeypatch, required, outcome):
    monkeypatch.setenv("DBOS_REQUIRE_PROGRAMS", required)
    with pytest.raises(BaseException, match="needs `pgbouncer` on the PATH") as raised:
        need("pgbouncer")
    assert raised.type is outcome.Exception
