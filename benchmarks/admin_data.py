"""Thirty days of a busy shop, written straight into the tables, for ``admin_pages``."""

from uuid import uuid4

from django.core.management import call_command
from django.db import connection

LONG = "import-1"

# A quarter are checkouts, each with a child. About 3% fail, 1% are cancelled, and 1% still wait,
# at all ages. In a million, 4,000 checkouts wait. The newest 2% are a backlog. The version changes
# every three days.
_WORKFLOWS = """
    INSERT INTO dbos_workflow_status (
        workflow_uuid, status, name, queue_name, application_version, serialization, attributes,
        subjects, parent_workflow_id, created_at, updated_at, started_at_epoch_ms, completed_at,
        delay_until_epoch_ms, executor_id, recovery_attempts, reason, detail, cause, error_type,
        failed_step
    )
    SELECT
        CASE mod(n, 4)
            WHEN 0 THEN 'order-' || n WHEN 1 THEN 'order-' || n - 1 || '-14'
            ELSE md5(n::text)::uuid::text
        END,
        status,
        CASE WHEN mod(n, 4000) = 3 THEN 'shop.nightly_report'
            ELSE 'shop.' || (ARRAY['checkout', 'ship', 'send_email', 'dunning'])[mod(n, 4) + 1]
        END,
        CASE WHEN mod(n, 4000) = 3 THEN 'reports'
            ELSE (ARRAY['default', 'shipping', 'mail', 'default'])[mod(n, 4) + 1]
        END,
        'v' || (n - 1) * 10 / %(size)s, 'portable_json',
        CASE WHEN mod(n, 4) = 0 THEN jsonb_build_object(
            'tenant', mod(n / 4, 500), 'channel', CASE WHEN mod(n, 12) = 0 THEN 'app' ELSE 'web' END
        ) END,
        CASE WHEN mod(n, 4) < 3 THEN jsonb_build_array('shop.order:' || n / 4 * 4) END,
        CASE WHEN mod(n, 4) = 1 THEN 'order-' || n - 1 END,
        at, at, CASE WHEN status NOT IN ('ENQUEUED', 'DELAYED') THEN at + 5 END,
        CASE WHEN status NOT IN ('ENQUEUED', 'DELAYED', 'PENDING', 'SUSPENDED')
            THEN at + 800 + 20000 / (1 + mod(luck, 100)) END,
        CASE WHEN status IN ('DELAYED', 'SUSPENDED') AND luck >= 5 THEN dbos_now() + 86400000 END,
        CASE WHEN status NOT IN ('ENQUEUED', 'DELAYED') THEN 'worker-' || mod(n, 20) END,
        CASE WHEN status = 'PENDING' AND mod(n, 10) = 0 THEN 3 ELSE 0 END,
        CASE WHEN status = 'SUSPENDED' THEN CASE
            WHEN luck < 5 THEN 'blocked' ELSE 'waiting'
        END END,
        CASE WHEN status = 'SUSPENDED' THEN CASE
            WHEN luck < 5 THEN 'diverges at step 2: recorded a, now b'
            ELSE 'a message on the topic ' || quote_literal(topic)
        END END,
        CASE WHEN status = 'SUSPENDED' AND luck >= 5
            THEN jsonb_build_object('code', 'message', 'topic', topic) END,
        CASE WHEN status = 'ERROR'
            THEN (ARRAY['CardDeclined', 'GatewayTimeout', 'KeyError'])[mod(n, 3) + 1] END,
        CASE WHEN status = 'ERROR' THEN (ARRAY['charge', 'deliver'])[mod(luck, 2) + 1] END
    FROM generate_series(1, %(size)s::bigint) n,
    LATERAL (
        SELECT mod(hashint8(n) & 2147483647, 10000) AS luck,
            (ARRAY['approval', 'confirmation', 'confirmation'])[mod(n, 3) + 1] AS topic,
            (SELECT dbos_now()) - 1000 - (%(size)s - n) * 2592000000 / %(size)s AS at
    ) drawn,
    LATERAL (
        SELECT CASE
            WHEN n > %(size)s * 0.98 THEN CASE WHEN luck < 250 THEN 'PENDING' ELSE 'ENQUEUED' END
            WHEN luck < 100 OR mod(n, 4) = 0 AND luck >= 9930 THEN 'SUSPENDED'
            WHEN luck < 120 THEN 'DELAYED'
            WHEN luck < 420 THEN 'ERROR' WHEN luck < 520 THEN 'CANCELLED'
            WHEN luck < 522 THEN 'MAX_RECOVERY_ATTEMPTS_EXCEEDED' ELSE 'SUCCESS'
        END AS status OFFSET 0
    ) chosen
"""

_THE_REST = f"""
    INSERT INTO dbos_workflow_input (workflow_uuid, inputs)
    SELECT workflow_uuid, '{{"positionalArgs": [1]}}' FROM dbos_workflow_status;

    INSERT INTO dbos_operation_outputs (
        workflow_uuid, function_id, function_name, output,
        started_at_epoch_ms, completed_at_epoch_ms
    )
    SELECT workflow_uuid, n, (ARRAY['reserve_stock', 'check_fraud', 'charge', 'settle'])[n],
        '"done"', created_at + n * 100, created_at + n * 100 + n * 900 / (3 + mod(position, 97))
    FROM dbos_workflow_status, generate_series(1, 4) n
    WHERE name = 'shop.checkout' AND started_at_epoch_ms IS NOT NULL
        AND n <= CASE cause ->> 'topic'
            WHEN 'approval' THEN 2 WHEN 'confirmation' THEN 3 ELSE 4
        END;

    INSERT INTO dbos_step_attempts (
        workflow_uuid, function_id, attempt, function_name, started_at_epoch_ms
    )
    SELECT workflow_uuid, 3, 1, 'charge', created_at + 250 FROM dbos_workflow_status
    WHERE name = 'shop.checkout' AND completed_at IS NOT NULL AND mod(position, 17) = 0;

    INSERT INTO dbos_workflow_status (workflow_uuid, status, name, queue_name, completed_at)
    VALUES ('{LONG}', 'ERROR', 'shop.import', 'default', dbos_now());

    INSERT INTO dbos_workflow_status (workflow_uuid, status, name, parent_workflow_id, completed_at)
    SELECT '{LONG}-' || n, 'SUCCESS', 'shop.import_row', '{LONG}', dbos_now()
    FROM generate_series(5, 10000, 5) n;

    INSERT INTO dbos_operation_outputs (
        workflow_uuid, function_id, function_name, output, child_workflow_id,
        started_at_epoch_ms, completed_at_epoch_ms
    )
    SELECT '{LONG}', n, 'import_row',
        to_json(ARRAY(
            SELECT md5(i::text) FROM generate_series(1, CASE n WHEN 50 THEN 150000 ELSE 8 END) i
        )),
        CASE WHEN mod(n, 5) = 0 THEN '{LONG}-' || n END,
        dbos_now() - 10001 + n, dbos_now() - 10000 + n
    FROM generate_series(1, 10000) n;

    INSERT INTO dbos_streams (workflow_uuid, key, "offset", value)
    SELECT '{LONG}', 'progress', n, n FROM generate_series(0, 9999) n;

    INSERT INTO dbos_workers (id, host, pid, workflow_names, concurrency, running, lease_ms)
    SELECT 'worker-' || n, 'host-' || n, n, '["shop.checkout", "shop.ship"]', 64, 25, 86400000
    FROM generate_series(0, 19) n;
"""


def load(size: int) -> None:
    import dbos_django as dbos
    from project.models import Order

    call_command("migrate", verbosity=0)
    call_command("loaddata", "products", verbosity=0)
    Order.objects.create(pk=400, customer=uuid4(), product_id=1, total=14)
    for number in range(50):
        dbos.queues.create(f"tenant-{number}", concurrency=5)
        dbos.schedules.create(f"report-{number}", "shop.nightly_report", f"{number} * * * *")
    with connection.cursor() as cursor:
        cursor.execute(_WORKFLOWS, {"size": size})
        cursor.execute(_THE_REST)
        # Autovacuum keeps a real table in this state.
        cursor.execute("VACUUM ANALYZE")
