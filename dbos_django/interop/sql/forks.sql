-- These triggers carry out a client's fork. A client copies rows from view to view, but the views
-- report Django's serialization format as portable JSON. So each trigger copies the original row
-- from the table instead, with its real format.

CREATE FUNCTION dbos._source_of(fork text) RETURNS text LANGUAGE sql STABLE
AS $$ SELECT forked_from FROM dbos_workflow_status WHERE workflow_uuid = fork $$;

CREATE FUNCTION dbos._check_not_undone(source text, last_reused int, verb text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    undone int;
BEGIN
    IF (SELECT undo_id FROM dbos_workflow_status WHERE workflow_uuid = source) IS NOT NULL THEN
        undone := {{first_compensated_step}};
        IF undone <= last_reused THEN
            PERFORM dbos._refuse(format(
                'The %s would reuse step %s of %L, which its compensations have undone. '
                '%s from that step or an earlier one.', lower(verb), undone, source, verb
            ));
        END IF;
    END IF;
END $$;

-- A workflow that is not redacted itself may have lost its copy of another's result.
CREATE FUNCTION dbos._check_intact(source text, first int, last int, verb text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM dbos._refuse(format(
        'The %s would reuse step %s of %L, which has been redacted. '
        '%s from that step or an earlier one.', lower(verb), min(function_id), source, verb
    ))
    FROM dbos_operation_outputs
    WHERE workflow_uuid = source AND function_id BETWEEN first AND last
        AND serialization = 'redacted'
    HAVING count(*) > 0;
END $$;

CREATE FUNCTION dbos._copy_step() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    source text := dbos._source_of(NEW.workflow_uuid);
BEGIN
    IF source IS NULL THEN
        PERFORM dbos._refuse('A client cannot record a step. It can only copy one into a fork.');
    END IF;
    PERFORM dbos._check_not_undone(source, NEW.function_id, 'Fork');
    PERFORM dbos._check_intact(source, NEW.function_id, NEW.function_id, 'Fork');
    -- See fork_journals.sql. No stream value has a negative offset.
    INSERT INTO dbos._copied VALUES (NEW.workflow_uuid, '', -NEW.function_id) ON CONFLICT DO NOTHING;
    INSERT INTO dbos_operation_outputs (
        workflow_uuid, function_id, function_name, output, error, serialization,
        child_workflow_id, started_at_epoch_ms, completed_at_epoch_ms, fingerprint, superseded
    )
    SELECT NEW.workflow_uuid, function_id, function_name, output, error, serialization,
        NEW.child_workflow_id, started_at_epoch_ms, completed_at_epoch_ms, fingerprint, superseded
    FROM dbos_operation_outputs WHERE workflow_uuid = source AND function_id = NEW.function_id;
    RETURN CASE WHEN FOUND THEN NEW END;
END $$;

CREATE TRIGGER on_insert INSTEAD OF INSERT ON dbos.operation_outputs
FOR EACH ROW EXECUTE FUNCTION dbos._copy_step();

CREATE FUNCTION dbos._copy_past_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO dbos_workflow_events_history (workflow_uuid, function_id, key, value, serialization)
    SELECT NEW.workflow_uuid, function_id, key, value, serialization
    FROM dbos_workflow_events_history
    WHERE workflow_uuid = dbos._source_of(NEW.workflow_uuid)
        AND function_id = NEW.function_id AND key = NEW.key;
    RETURN CASE WHEN FOUND THEN NEW END;
END $$;

CREATE TRIGGER on_insert INSTEAD OF INSERT ON dbos.workflow_events_history
FOR EACH ROW EXECUTE FUNCTION dbos._copy_past_event();

-- Clients copy the events' history first, so an event's value is taken from the fork's history.
CREATE FUNCTION dbos._copy_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF dbos._first_discarded_step() IS NOT NULL THEN
        RETURN NULL;  -- This is a rewind, and the engine will restore the events.
    END IF;
    INSERT INTO dbos_workflow_events (workflow_uuid, key, value, serialization)
    SELECT workflow_uuid, key, value, serialization FROM dbos_workflow_events_history
    WHERE workflow_uuid = NEW.workflow_uuid AND key = NEW.key ORDER BY function_id DESC LIMIT 1;
    RETURN CASE WHEN FOUND THEN NEW END;
END $$;

CREATE TRIGGER on_insert INSTEAD OF INSERT ON dbos.workflow_events
FOR EACH ROW EXECUTE FUNCTION dbos._copy_event();

-- Steps that ran concurrently, or again after a rewind, wrote stream values out of step order.
-- Copying only the earlier steps' values can then leave gaps between offsets. So the values that a
-- statement names are collected in this table, and copied with new offsets when it ends.
CREATE TABLE dbos._copied (fork text, key text, "offset" int, PRIMARY KEY (fork, key, "offset"));

CREATE FUNCTION dbos._note_stream_value() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO dbos._copied VALUES (NEW.workflow_uuid, NEW.key, NEW."offset");
    RETURN NEW;
END $$;

CREATE TRIGGER on_insert INSTEAD OF INSERT ON dbos.streams
FOR EACH ROW EXECUTE FUNCTION dbos._note_stream_value();

CREATE FUNCTION dbos._copy_stream_values() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    WITH noted AS (DELETE FROM dbos._copied RETURNING *)
    INSERT INTO dbos_streams (workflow_uuid, key, "offset", function_id, value, serialization)
    SELECT fork, key, row_number() OVER (PARTITION BY fork, key ORDER BY "offset") - 1, source.*
    FROM noted, LATERAL (
        SELECT function_id, value, serialization FROM dbos_streams stored
        WHERE workflow_uuid = dbos._source_of(fork) AND key = noted.key AND "offset" = noted."offset"
            AND {{keeps_value}}
        LIMIT 1
    ) source;
    RETURN NULL;
END $$;

CREATE TRIGGER after_insert AFTER INSERT ON dbos.streams
FOR EACH STATEMENT EXECUTE FUNCTION dbos._copy_stream_values();
