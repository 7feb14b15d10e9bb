-- These triggers refuse the writes that a client may not make. An undo workflow runs whichever
-- steps its inputs name, and those inputs come from checkpoints. So a client that could write
-- inputs or checkpoints could run any step.
--
-- The from_client column is not enough to recognise a client, which can set it itself, and
-- ON CONFLICT DO UPDATE bypasses a view's triggers. So the triggers on the tables also treat any
-- role that has no rights on the table as a client.

ALTER TABLE dbos_workflow_input ADD from_client boolean;

CREATE OR REPLACE VIEW dbos.workflow_input AS
SELECT workflow_uuid, inputs, retention_timestamp, from_client FROM dbos_workflow_input;

ALTER VIEW dbos.workflow_input ALTER from_client SET DEFAULT true;

DROP TRIGGER dbos_client_enqueue ON dbos_workflow_status;

CREATE TRIGGER dbos_client_enqueue BEFORE INSERT ON dbos_workflow_status
FOR EACH ROW WHEN (
    NEW.from_client OR NOT has_table_privilege('dbos_workflow_status'::regclass, 'INSERT')
) EXECUTE FUNCTION dbos._on_enqueue();

CREATE FUNCTION dbos._on_input() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    w dbos_workflow_status;
BEGIN
    SELECT * INTO w FROM dbos_workflow_status WHERE workflow_uuid = NEW.workflow_uuid;
    IF NOT FOUND THEN
        PERFORM dbos._refuse(format('There is no workflow %L to take inputs.', NEW.workflow_uuid));
    ELSIF w.name = {{undo_workflow}} THEN
        PERFORM dbos._refuse('Only the engine writes the inputs of dbos.undo.');
    ELSIF w.is_debounced AND w.status = 'DELAYED' AND w.from_client IS NOT TRUE THEN
        PERFORM dbos._refuse('A client can debounce only a workflow that a client debounced.');
    ELSIF EXISTS (SELECT FROM dbos_workflow_input WHERE workflow_uuid = w.workflow_uuid) THEN
        -- A repeated enqueue changes nothing. Only a client's own debounce replaces inputs.
        IF (w.from_client AND w.is_debounced AND w.status = 'DELAYED' AND w.forked_from IS NULL)
            IS NOT TRUE
        THEN
            RETURN NULL;
        END IF;
    ELSIF w.forked_from IS NOT NULL AND NEW.inputs IS DISTINCT FROM (
        SELECT inputs FROM dbos_workflow_input WHERE workflow_uuid = w.forked_from
    ) THEN
        PERFORM dbos._refuse('A fork keeps the inputs of its source. Enqueue a new workflow.');
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER dbos_client_input BEFORE INSERT ON dbos_workflow_input
FOR EACH ROW WHEN (
    NEW.from_client OR NOT has_table_privilege('dbos_workflow_input'::regclass, 'INSERT')
) EXECUTE FUNCTION dbos._on_input();

CREATE FUNCTION dbos._refuse_write() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM dbos._refuse(format('A client cannot change %s.', TG_ARGV[0]));
END $$;

CREATE TRIGGER dbos_client_identity
AFTER UPDATE OF workflow_uuid, name, forked_from, is_debounced, from_client ON dbos_workflow_status
FOR EACH ROW WHEN (NOT has_table_privilege('dbos_workflow_status'::regclass, 'UPDATE'))
EXECUTE FUNCTION dbos._refuse_write('a workflow''s id, name or origin');

CREATE TRIGGER dbos_client_identity AFTER UPDATE OF workflow_uuid ON dbos_workflow_input
FOR EACH ROW WHEN (NOT has_table_privilege('dbos_workflow_input'::regclass, 'UPDATE'))
EXECUTE FUNCTION dbos._refuse_write('a workflow''s inputs');

CREATE TRIGGER read_only INSTEAD OF UPDATE ON dbos.workflow_input
FOR EACH ROW EXECUTE FUNCTION dbos._refuse_write('a workflow''s inputs');
CREATE TRIGGER read_only INSTEAD OF INSERT OR UPDATE ON dbos.workflow_output
FOR EACH ROW EXECUTE FUNCTION dbos._refuse_write('a workflow''s outcome');
CREATE TRIGGER read_only INSTEAD OF UPDATE ON dbos.operation_outputs
FOR EACH ROW EXECUTE FUNCTION dbos._refuse_write('a workflow''s steps');
CREATE TRIGGER read_only INSTEAD OF UPDATE ON dbos.workflow_events
FOR EACH ROW EXECUTE FUNCTION dbos._refuse_write('a workflow''s events');
CREATE TRIGGER read_only INSTEAD OF UPDATE ON dbos.workflow_events_history
FOR EACH ROW EXECUTE FUNCTION dbos._refuse_write('a workflow''s events');
CREATE TRIGGER read_only INSTEAD OF UPDATE ON dbos.streams
FOR EACH ROW EXECUTE FUNCTION dbos._refuse_write('a workflow''s streams');

-- A client deletes a workflow table by table. Its deletes from these views are ignored, because
-- deleting the workflow's own row removes these rows too.
CREATE FUNCTION dbos._keep_row() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RETURN NULL;
END $$;

CREATE TRIGGER keep_row INSTEAD OF DELETE ON dbos.workflow_input
FOR EACH ROW EXECUTE FUNCTION dbos._keep_row();
CREATE TRIGGER keep_row INSTEAD OF DELETE ON dbos.workflow_output
FOR EACH ROW EXECUTE FUNCTION dbos._keep_row();
CREATE TRIGGER keep_row INSTEAD OF DELETE ON dbos.operation_outputs
FOR EACH ROW EXECUTE FUNCTION dbos._keep_row();
CREATE TRIGGER keep_row INSTEAD OF DELETE ON dbos.workflow_events_history
FOR EACH ROW EXECUTE FUNCTION dbos._keep_row();
CREATE TRIGGER keep_row INSTEAD OF DELETE ON dbos.streams
FOR EACH ROW EXECUTE FUNCTION dbos._keep_row();
