"""Triggers that watch the engine's tables, and so catch what the final state would hide."""

from .workflows import CONCURRENCY, WORKER_CONCURRENCY

#: Matches the names of the workflows that deploys change.
_CHANGES = "^tests.faults.releases"
#: Matches the names of those that fail until the operator retries them.
_RETRIED = "(shipment|courier)$"

TRIGGERS = f"""
CREATE TABLE deleted_steps (LIKE dbos_operation_outputs INCLUDING DEFAULTS);
-- The spans of time whose commits a failover has lost.
CREATE TABLE lags (lag tstzrange);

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

CREATE FUNCTION worker_removed() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM sight(false, 'worker removed', old.id, extract(epoch FROM clock_timestamp())::bigint);
    RETURN NULL;
END $$;

CREATE FUNCTION abandoned() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM sight(false, 'abandoned', new.workflow_uuid);
    RETURN NULL;
END $$;

-- The sighting is part of the entry's transaction, so it is seen only if that commits.
CREATE FUNCTION forbidden_entry() RETURNS trigger LANGUAGE plpgsql SET search_path = public
AS $$ BEGIN
    PERFORM sight(true, TG_ARGV[0], new.workflow);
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
    ELSIF new.function_name ~ '^hang' AND new.output IS NOT NULL THEN
        PERFORM sight(true, 'a late result was recorded', new.workflow_uuid, new.function_id);
    ELSIF new.function_name ~ '^(attempt|book)' AND new.output NOT LIKE '"' || w.owner_xid || '/%'
    THEN
        PERFORM sight(true, 'two owners: a checkpoint by a former owner',
            new.workflow_uuid, new.function_id);
    END IF;
    RETURN NULL;
END $$;

-- Only a delete, a rewind or a continue_as_new removes a result, and the last two requeue.
-- A typo's error is removed too, and so is one that is retried, so that the step runs again.
CREATE FUNCTION step_deleted() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$ BEGIN
    INSERT INTO deleted_steps SELECT old.*;
    IF (SELECT status <> 'ENQUEUED' AND (old.error IS NULL OR name !~ '{_CHANGES}|{_RETRIED}')
        FROM dbos_workflow_status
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
        IF used <= most THEN
            SELECT count(*), {WORKER_CONCURRENCY} INTO used, most FROM dbos_workflow_status
            WHERE status = 'PENDING' AND queue_name = 'limited' AND executor_id = new.executor_id;
        END IF;
    ELSE
        SELECT count(*), 1 INTO used, most FROM dbos_workflow_status
        WHERE queue_name = new.queue_name AND queue_partition_key = new.queue_partition_key
            AND started_at_epoch_ms IS NOT NULL
            AND status IN ('ENQUEUED', 'DELAYED', 'PENDING', 'SUSPENDED');
    END IF;
    IF used > most THEN
        PERFORM sight(true, 'a limit was exceeded on ' || new.queue_name, new.workflow_uuid, used);
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION aborted(workflow text) RETURNS bool LANGUAGE sql AS $$
    SELECT EXISTS (
        SELECT FROM faults_touch WHERE family = left(workflow, 8)
            AND action IN ('cancel', 'delete')
    )
$$;

-- Whether the workflow's own logic, its timeout or an operator has brought it to this end.
CREATE FUNCTION explained(w dbos_workflow_status) RETURNS bool LANGUAGE sql AS $$
    SELECT CASE
        WHEN w.status = 'CANCELLED' THEN w.name ~ 'overdue$' OR aborted(w.workflow_uuid)
        WHEN w.status <> 'ERROR' THEN w.name ~ 'unruly.crasher$'
        WHEN w.error_type = 'LookupError' THEN w.name ~ 'saga$'
        WHEN w.error_type = 'ConnectionRefusedError' THEN w.name ~ '{_RETRIED}'
        WHEN w.error_type IN ('WorkflowCancelled', 'WorkflowNotFound', 'StreamAborted')
            THEN aborted(w.workflow_uuid)
        ELSE false
    END
$$;

CREATE FUNCTION demand_explanation() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF NOT explained(new) THEN
        PERFORM sight(true, concat_ws(', ', TG_ARGV[0], new.name, new.status, new.error_type),
            new.workflow_uuid);
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION blocked() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF new.name ~ '{_CHANGES}' THEN
        PERFORM sight(false, 'blocked', new.workflow_uuid);
    ELSE
        PERFORM sight(true, 'blocked with no change of code: ' || new.detail, new.workflow_uuid);
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION credited() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF NOT EXISTS (SELECT FROM faults_entry WHERE token = new.saw) THEN
        PERFORM sight(true, 'a credit has no debit', new.workflow);
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER failed AFTER UPDATE ON dbos_workflow_status FOR EACH ROW
WHEN (old.status <> new.status AND new.status IN ('ERROR', 'MAX_RECOVERY_ATTEMPTS_EXCEEDED'))
EXECUTE FUNCTION demand_explanation('a failure that the workflow did not cause');

CREATE TRIGGER compensated AFTER UPDATE ON dbos_workflow_status FOR EACH ROW
WHEN (old.undo_id IS NULL AND new.undo_id IS NOT NULL)
EXECUTE FUNCTION demand_explanation('a compensation that the workflow did not cause');

CREATE TRIGGER blocked AFTER UPDATE ON dbos_workflow_status FOR EACH ROW
WHEN (old.status = 'PENDING' AND new.reason = 'blocked') EXECUTE FUNCTION blocked();

CREATE TRIGGER handed_back AFTER UPDATE ON dbos_workflow_status FOR EACH ROW
WHEN (old.status = 'PENDING' AND new.reason = 'passed_on' AND new.name !~ '{_CHANGES}'
    AND new.name <> 'dbos.undo')
EXECUTE FUNCTION tally('handed back');

CREATE TRIGGER credited AFTER INSERT ON faults_entry FOR EACH ROW
WHEN (new.label = 'credit') EXECUTE FUNCTION credited();

CREATE TRIGGER late AFTER INSERT ON faults_entry FOR EACH ROW
WHEN (new.label = 'late') EXECUTE FUNCTION forbidden_entry('a late transaction committed');

CREATE TRIGGER left_open AFTER INSERT ON faults_entry FOR EACH ROW
WHEN (new.label = 'left open')
EXECUTE FUNCTION forbidden_entry('a transaction that a step left open committed');

CREATE TRIGGER soiled AFTER INSERT ON faults_entry FOR EACH ROW
WHEN (current_setting('faults.dirt', true) <> '')
EXECUTE FUNCTION forbidden_entry('session state reached another step');

CREATE TRIGGER abandoned AFTER INSERT ON dbos_abandoned_attempts
FOR EACH ROW EXECUTE FUNCTION abandoned();

CREATE TRIGGER removed AFTER DELETE ON dbos_workers
FOR EACH ROW EXECUTE FUNCTION worker_removed();

CREATE TRIGGER written AFTER INSERT ON dbos_operation_outputs
FOR EACH ROW EXECUTE FUNCTION step_written();

CREATE TRIGGER changed AFTER UPDATE ON dbos_operation_outputs FOR EACH ROW
WHEN (to_jsonb(old) - 'superseded' <> to_jsonb(new) - 'superseded')
EXECUTE FUNCTION violation('a checkpoint was changed');

CREATE TRIGGER deleted AFTER DELETE ON dbos_operation_outputs
FOR EACH ROW EXECUTE FUNCTION step_deleted();

CREATE TRIGGER stolen AFTER UPDATE ON dbos_workflow_status FOR EACH ROW
WHEN (old.status = 'PENDING' AND new.status = 'PENDING' AND old.owner_xid <> new.owner_xid)
EXECUTE FUNCTION violation('two owners: a running workflow was claimed');

CREATE TRIGGER unowned AFTER UPDATE ON dbos_workflow_status FOR EACH ROW
WHEN (old.status NOT IN ('PENDING', new.status) AND new.status IN ('SUCCESS', 'ERROR', 'SUSPENDED'))
EXECUTE FUNCTION violation('two owners: a workflow that was not running ended or was suspended');

CREATE TRIGGER limited AFTER UPDATE ON dbos_workflow_status FOR EACH ROW
WHEN (old.status <> 'PENDING' AND new.status = 'PENDING'
    AND new.queue_name IN ('limited', 'locked', 'dbos.exclusive'))
EXECUTE FUNCTION count_against_limit();

CREATE TRIGGER rated AFTER UPDATE ON dbos_workflow_status FOR EACH ROW
WHEN (new.queue_name = 'rated' AND old.started_at_epoch_ms IS NULL AND new.status = 'PENDING')
EXECUTE FUNCTION tally('rated start');

CREATE TRIGGER recovered AFTER UPDATE ON dbos_workflow_status FOR EACH ROW
WHEN (new.recovery_attempts > old.recovery_attempts) EXECUTE FUNCTION tally('recovered');

CREATE TRIGGER deleted AFTER DELETE ON dbos_workflow_status
FOR EACH ROW EXECUTE FUNCTION tally('deleted');
"""

#: Writes to the tables that ``full_disk`` lists fail as they do on a full disk.
FULL_DISK = """
CREATE TABLE full_disk AS SELECT '{}'::text[] AS tables;

CREATE FUNCTION need_space() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF (SELECT TG_TABLE_NAME = ANY(tables) FROM public.full_disk) THEN
        RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device';
    END IF;
    RETURN NULL;
END $$;

DO $$ DECLARE name text; BEGIN
    FOR name IN SELECT tablename FROM pg_tables
        WHERE tablename ~ '^(dbos|faults)_' AND tablename <> 'faults_sighting'
    LOOP
        EXECUTE 'CREATE TRIGGER need_space AFTER INSERT OR UPDATE ON ' || name
            || ' FOR EACH ROW EXECUTE FUNCTION need_space()';
    END LOOP;
END $$;
"""
