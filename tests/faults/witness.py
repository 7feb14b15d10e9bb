"""Triggers that watch the engine's tables, and so catch what the final state would hide."""

from .workflows import CONCURRENCY

TRIGGERS = f"""
CREATE TABLE deleted_steps (LIKE dbos_operation_outputs INCLUDING DEFAULTS);

CREATE FUNCTION sight(violation bool, what text, workflow text, number bigint DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO faults_sighting (violation, what, workflow, number)
    VALUES (violation, what, workflow, number);
END $$;

CREATE FUNCTION violation() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM sight(true, TG_ARGV[0], old.workflow_uuid);
    RETURN NULL;
END $$;

CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM sight(false, TG_ARGV[0], old.workflow_uuid, new.started_at_epoch_ms);
    RETURN NULL;
END $$;

CREATE FUNCTION step_written() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE w record;
BEGIN
    SELECT status, owner_xid, forked_from IS NOT NULL AND claims = 0 AS copied INTO w
    FROM dbos_workflow_status WHERE workflow_uuid = new.workflow_uuid;
    IF w.copied THEN
        RETURN NULL;
    ELSIF w.status IS DISTINCT FROM 'PENDING' THEN
        PERFORM sight(true, 'two owners: a checkpoint for a workflow that is not running',
            new.workflow_uuid, new.function_id);
    ELSIF new.function_name ~ '^(attempt|book)' AND new.output NOT LIKE '"' || w.owner_xid || '/%'
    THEN
        PERFORM sight(true, 'two owners: a checkpoint by a former owner',
            new.workflow_uuid, new.function_id);
    END IF;
    RETURN NULL;
END $$;

-- Only a delete, a rewind or a continue_as_new removes checkpoints, and the last two requeue.
CREATE FUNCTION step_deleted() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$ BEGIN
    INSERT INTO deleted_steps SELECT old.*;
    IF (SELECT status <> 'ENQUEUED' FROM dbos_workflow_status
        WHERE workflow_uuid = old.workflow_uuid)
    THEN
        PERFORM sight(true, 'a checkpoint was deleted', old.workflow_uuid, old.function_id);
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION count_against_limit() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off
AS $$
DECLARE used int; most int;
BEGIN
    IF new.queue_name = 'limited' THEN
        SELECT count(*), {CONCURRENCY} INTO used, most FROM dbos_workflow_status
        WHERE status = 'PENDING' AND queue_name = 'limited';
    ELSE
        SELECT count(*), 1 INTO used, most FROM dbos_workflow_status
        WHERE queue_name = 'locked' AND queue_partition_key = new.queue_partition_key
            AND started_at_epoch_ms IS NOT NULL
            AND status IN ('ENQUEUED', 'DELAYED', 'PENDING', 'SUSPENDED');
    END IF;
    IF used > most THEN
        PERFORM sight(true, 'a limit was exceeded on ' || new.queue_name, new.workflow_uuid, used);
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER written AFTER INSERT ON dbos_operation_outputs
FOR EACH ROW EXECUTE FUNCTION step_written();

CREATE TRIGGER changed AFTER UPDATE ON dbos_operation_outputs
FOR EACH ROW EXECUTE FUNCTION violation('a checkpoint was changed');

CREATE TRIGGER deleted AFTER DELETE ON dbos_operation_outputs
FOR EACH ROW EXECUTE FUNCTION step_deleted();

CREATE TRIGGER stolen AFTER UPDATE ON dbos_workflow_status FOR EACH ROW
WHEN (old.status = 'PENDING' AND new.status = 'PENDING' AND old.owner_xid <> new.owner_xid)
EXECUTE FUNCTION violation('two owners: a running workflow was claimed');

CREATE TRIGGER unowned AFTER UPDATE ON dbos_workflow_status FOR EACH ROW
WHEN (old.status NOT IN ('PENDING', new.status) AND new.status IN ('SUCCESS', 'ERROR', 'SUSPENDED'))
EXECUTE FUNCTION violation('two owners: a workflow that was not running ended or parked');

CREATE TRIGGER limited AFTER UPDATE ON dbos_workflow_status FOR EACH ROW
WHEN (old.status <> 'PENDING' AND new.status = 'PENDING' AND new.queue_name IN ('limited','locked'))
EXECUTE FUNCTION count_against_limit();

CREATE TRIGGER rated AFTER UPDATE ON dbos_workflow_status FOR EACH ROW
WHEN (new.queue_name = 'rated' AND old.started_at_epoch_ms IS NULL AND new.status = 'PENDING')
EXECUTE FUNCTION tally('rated start');

CREATE TRIGGER recovered AFTER UPDATE ON dbos_workflow_status FOR EACH ROW
WHEN (new.recovery_attempts > old.recovery_attempts) EXECUTE FUNCTION tally('recovered');

CREATE TRIGGER deleted AFTER DELETE ON dbos_workflow_status
FOR EACH ROW EXECUTE FUNCTION tally('deleted');
"""
