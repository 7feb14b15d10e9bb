-- This removes the schema. Nothing cascades, so it fails if a project's own view or trigger still
-- depends on the schema.

DROP TRIGGER dbos_client_enqueue ON dbos_workflow_status;
DROP TRIGGER dbos_client_send ON dbos_notifications;

DROP VIEW dbos.workflow_status, dbos.workflow_input, dbos.workflow_output, dbos.operation_outputs,
    dbos.notifications, dbos.workflow_events, dbos.workflow_events_history, dbos.streams;
DROP TABLE dbos._deleted, dbos._copied;

DO $$
BEGIN
    EXECUTE (
        SELECT 'DROP FUNCTION ' || string_agg(oid::regprocedure::text, ', ') FROM pg_proc
        WHERE pronamespace = {{namespace}} AND (
            starts_with(proname, '_')
            OR proname IN ('client_format', 'enqueue_workflow', 'send_message')
        )
    );
END $$;

DROP SCHEMA dbos;

ALTER TABLE dbos_workflow_status DROP from_client, DROP client_serialization, DROP client_inputs,
    DROP client_object_name, DROP client_object_id;
ALTER TABLE dbos_notifications DROP from_client;
