"""Workers follow a change of primary, also to one that has lost their last commits."""

import pytest
from django.db import connection

from tests.e2e.deployments.site import connected_to
from tests.e2e.outages.shop import WRITES, address, cluster, drop_sessions, new_cluster, shop, sql  # noqa: F401
from tests.support.common import marks, wait_until


@pytest.fixture
def standby(shop, cluster, tmp_path):
    standby = new_cluster(tmp_path / "standby")
    standby.follow(cluster)
    yield standby
    shop.close()  # The workers stop while they still have a database.
    standby.stop("immediate")


def test_connections_that_reached_a_standby_are_given_up(shop, cluster, standby):
    shop.begin(WRITES)
    wait_until_replayed(cluster, standby)
    shop.point_at(standby)
    drop_sessions(cluster)
    shop.run_into_the_outage()
    wait_until(lambda: "cannot execute" in standby.log.read_text(), "the standby to refuse")
    shop.point_at(cluster)  # The standby stays up, so nothing breaks the connections to it.
    shop.assert_unharmed()


@pytest.mark.parametrize("workflow", ["transfer", "async transfer"])
def test_a_failover_to_a_standby_that_lacks_the_debit(shop, cluster, standby, workflow):
    shop.workers()
    shop.start(["transfer"] * 10, workflow)
    shop.wait_for_all("reached debit")
    # The standby knows that this worker owns the workflows, so the fence will let it write.
    wait_until_replayed(cluster, standby)
    standby.stop()
    shop.open("debit")
    shop.wait_for_all("reached outage")
    assert len(marks("debit")) == 10

    cluster.stop("immediate")
    connection.close()
    standby.start()
    standby.promote()
    with connected_to(**address(standby)):
        assert marks("debit") == []
        shop.point_at(standby)
        shop.open("outage")
        shop.assert_unharmed()
        assert len(marks("debit")) == len(marks("credit")) == 10


def wait_until_replayed(primary, standby):
    [(position,)] = sql(primary, "SELECT pg_current_wal_insert_lsn()")
    sql(primary, "SELECT pg_switch_wal()")
    replayed = f"SELECT pg_last_wal_replay_lsn() >= '{position}'"
    wait_until(lambda: sql(standby, replayed) == [(True,)], "the standby to catch up")
