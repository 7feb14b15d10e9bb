"""Children keep their tenant: they inherit attributes, and a partition where they need one."""

import pytest

import dbos_django as dbos
from dbos_django import testing
from tests.support.common import row
from tests.support.wallets import Wallet

pytestmark = pytest.mark.django_db
tenants = dbos.Queue("tenants", partition_rate_limit=(100, 1))


@dbos.workflow
def leaf():
    pass


@dbos.workflow
def relay(*_):
    return leaf.using(queue=tenants).start()


locked_relay = dbos.workflow(lambda wallet: relay(), name="locked relay", exclusive=True)


def test_children_inherit_attributes_and_can_add_to_them():
    @dbos.workflow
    def parent():
        children = [leaf.start(), leaf.using(attributes={"plan": "gold", "n": 1}).start()]
        children += [*leaf.start_many([(), ()]), dbos.step(leaf.start, name="in a step")()]
        dbos.set_attributes(dbos.current().workflow_id, {"tenant": "moved"})
        return [*children, leaf.start()]

    given = {"tenant": "acme", "plan": "free"}
    children = testing.run(parent.using(attributes=given))
    assert [row(child).attributes for child in children] == [
        given,
        {"tenant": "acme", "plan": "gold", "n": 1},
        *[given] * 3,
        {"tenant": "moved"},
    ]


def test_children_inherit_the_partition_only_where_their_queue_has_partitions():
    dbos.queues.create("made at run time", partition_concurrency=5)

    @dbos.workflow
    def parent(wallet):
        on_tenants = leaf.using(queue=tenants)
        return [
            on_tenants.start(),
            *on_tenants.start_many([(), ()]),
            leaf.using(queue="made at run time").start(),
            relay(),
            locked_relay(wallet),
            on_tenants.using(partition="own").start(),
            leaf.start(),
        ]

    children = testing.run(parent.using(queue=tenants, partition="acme"), Wallet.objects.create())
    assert [row(child).queue_partition_key for child in children] == [*["acme"] * 6, "own", None]


def test_a_child_with_no_partition_to_inherit_is_refused():
    with pytest.raises(dbos.InvalidArgument, match="need a key"):
        testing.run(locked_relay, Wallet.objects.create())
