-- These views make the engine's tables look like DBOS's. Clients insert with ON CONFLICT, which
-- Postgres allows only where it can pass the insert straight to the table. So each column that they
-- fill must be a column of the table. Their other writes go to triggers on the views, which the
-- engine's own statements never fire.

CREATE SCHEMA IF NOT EXISTS dbos;

ALTER TABLE dbos_workflow_status
    ADD from_client boolean,
    -- The format that clients see. They expect one format for both the input and the result, and
    -- they do not know django_json.
    ADD client_serialization text DEFAULT 'portable_json',
    -- Clients name these in every insert. They stay null.
    ADD client_inputs text,
    ADD client_object_name text,
    ADD client_object_id text;

ALTER TABLE dbos_notifications ADD from_client boolean;

-- django_json is JSON with type tags, so a client can read it as portable JSON, with the tags.
-- A redacted value is such a tag too.
CREATE FUNCTION dbos.client_format(format text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN coalesce(nullif(nullif(format, 'django_json'), 'redacted'), 'portable_json');

CREATE VIEW dbos.workflow_status AS
SELECT workflow_uuid, status, name, class_name, config_name, attributes,
    authenticated_user, assumed_role, authenticated_roles,
    application_name, application_version, application_id,
    queue_name, queue_partition_key, deduplication_id, priority, rate_limited,
    is_debounced, debounce_deadline_epoch_ms, schedule_name,
    created_at, updated_at, started_at_epoch_ms, completed_at,
    workflow_timeout_ms, workflow_deadline_epoch_ms, delay_until_epoch_ms, suspend_key,
    executor_id, owner_xid, creator_xid, recovery_attempts,
    parent_workflow_id, forked_from, was_forked_from,
    client_serialization AS serialization, client_inputs AS inputs,
    client_object_name AS object_name, client_object_id AS object_id,
    NULL::text AS output, NULL::text AS error,
    NULL::text[] AS result_waiter_ids, NULL::boolean AS archive_pending,
    from_client
FROM dbos_workflow_status;

CREATE VIEW dbos.workflow_input AS
SELECT workflow_uuid, inputs, retention_timestamp FROM dbos_workflow_input;

CREATE VIEW dbos.workflow_output AS
SELECT workflow_uuid, output, error, retention_timestamp FROM dbos_workflow_output;

CREATE VIEW dbos.operation_outputs AS
SELECT workflow_uuid, function_id, function_name, output, error, child_workflow_id,
    started_at_epoch_ms, completed_at_epoch_ms, application_name, retention_timestamp,
    dbos.client_format(serialization) AS serialization
FROM dbos_operation_outputs;

CREATE VIEW dbos.notifications AS
SELECT message_uuid, destination_uuid, topic, message, serialization, created_at_epoch_ms,
    consumed, consumed_by_function_id, from_client
FROM dbos_notifications;

CREATE VIEW dbos.workflow_events AS
SELECT workflow_uuid, key, value, dbos.client_format(serialization) AS serialization
FROM dbos_workflow_events;

CREATE VIEW dbos.workflow_events_history AS
SELECT workflow_uuid, function_id, key, value, dbos.client_format(serialization) AS serialization
FROM dbos_workflow_events_history;

CREATE VIEW dbos.streams AS
SELECT workflow_uuid, key, "offset", function_id, value,
    dbos.client_format(serialization) AS serialization
FROM dbos_streams;

-- A view's default applies only to inserts through it, so it marks clients' rows.
ALTER VIEW dbos.workflow_status ALTER from_client SET DEFAULT true;
ALTER VIEW dbos.notifications ALTER from_client SET DEFAULT true;
