-- Dropping a function takes the triggers of guards.sql with it.
DROP FUNCTION dbos._on_input, dbos._refuse_write, dbos._keep_row CASCADE;

-- A view cannot lose a column without losing its grants, so the column stays, empty.
CREATE OR REPLACE VIEW dbos.workflow_input AS
SELECT workflow_uuid, inputs, retention_timestamp, NULL::boolean AS from_client
FROM dbos_workflow_input;

ALTER VIEW dbos.workflow_input ALTER from_client DROP DEFAULT;
ALTER TABLE dbos_workflow_input DROP from_client;
