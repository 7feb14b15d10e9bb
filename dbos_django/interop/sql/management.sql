-- These triggers carry out a client's cancel, resume, delete and smaller changes.
--
-- A client sends an UPDATE or a DELETE of the view. Comparing OLD with NEW shows what it wants. But
-- OLD was read without a lock and may be out of date, so what happens depends on the locked row.

-- Tells workers to stop the steps of workflows that they have lost, and waiters to check again.
CREATE FUNCTION dbos._announce_change() RETURNS void LANGUAGE sql
AS $$ SELECT pg_notify('dbos', 'client:wa* ') $$;

CREATE FUNCTION dbos._client_cancel(w dbos_workflow_status) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- A client cancels a tree level by level, so it also finds the undo workflow that its cancel of
    -- the level above has just started. That one must run.
    IF w.status NOT IN {{live}} OR w.name = {{undo_workflow}} THEN
        RETURN;
    END IF;
    PERFORM {{cancel}}(
        ids => json_build_array(w.workflow_uuid), compensate => true, reason => NULL,
        -- A worker with no row has stopped or been declared dead, so there is no step to wait for.
        lease => coalesce((SELECT lease_ms FROM dbos_workers WHERE id = w.executor_id), 0)
    );
    -- A resume recognises the workflows that were cancelled together by their equal completed_at.
    -- A client uses a statement for each level, so they all get the time of its transaction.
    UPDATE dbos_workflow_status
    SET completed_at = floor(date_part('epoch', transaction_timestamp()) * 1000)
    WHERE workflow_uuid = w.workflow_uuid;
    -- The worker that takes this wake-up logs the cancel and sends Django's signal.
    INSERT INTO dbos_wakeups (workflow_uuid, cancelled_name) VALUES (w.workflow_uuid, w.name);
    PERFORM dbos._announce_change();
END $$;

CREATE FUNCTION dbos._client_resume(w dbos_workflow_status, queue text, partition_key text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    why text;
BEGIN
    SELECT refusal INTO why FROM {{resume}}(
        ids => json_build_array(w.workflow_uuid), queue => queue, "partition" => partition_key
    );
    IF NOT FOUND THEN
        RETURN;
    ELSIF why IS NOT NULL THEN
        PERFORM dbos._refuse(why);
    ELSIF queue IS NOT NULL THEN
        PERFORM dbos._check_destination(queue, coalesce(partition_key, w.queue_partition_key));
    END IF;
    PERFORM dbos._announce_change();
END $$;

-- Applies a client's change of attributes (from seen to wanted) to the row's actual attributes, so
-- that two clients which set different keys at the same time both succeed.
CREATE FUNCTION dbos._merged(seen jsonb, wanted jsonb, actual jsonb) RETURNS jsonb LANGUAGE sql
RETURN CASE WHEN wanted IS NULL OR actual IS NOT DISTINCT FROM seen THEN wanted ELSE (
    SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM (
        SELECT key, CASE WHEN wanted -> key IS DISTINCT FROM seen -> key
            THEN wanted -> key ELSE actual -> key END AS value
        FROM jsonb_object_keys(coalesce(actual, '{}') || wanted) key
    ) entries WHERE value IS NOT NULL
) END;

CREATE FUNCTION dbos._on_update() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    w dbos_workflow_status;
    changed text[] := ARRAY(
        SELECT key FROM jsonb_each(to_jsonb(NEW))
        WHERE value <> to_jsonb(OLD) -> key AND key <> 'updated_at'
    );
    new_queue text := nullif(nullif(NEW.queue_name, OLD.queue_name), '_dbos_internal_queue');
    new_partition text := nullif(nullif(NEW.queue_partition_key, OLD.queue_partition_key), '');
BEGIN
    -- After a send, a client brings the receiver's wake time forward. That can be ignored, because
    -- the send has already queued a wake-up, which needs no lock on the receiver.
    IF changed = '{}' OR (OLD.status = 'SUSPENDED' AND changed = '{delay_until_epoch_ms}') THEN
        RETURN NEW;
    END IF;
    SELECT * INTO w FROM dbos_workflow_status WHERE workflow_uuid = OLD.workflow_uuid
    FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;

    IF NEW.status = 'ENQUEUED' AND dbos._first_discarded_step() IS NOT NULL THEN
        -- The history has changed since the client read it. The client then asks for another try.
        IF (w.status, w.completed_at) IS DISTINCT FROM (OLD.status, OLD.completed_at) THEN
            RETURN NULL;
        END IF;
        PERFORM dbos._client_rewind(
            w, new_queue, new_partition, nullif(NEW.application_version, OLD.application_version)
        );
    ELSIF changed = '{attributes}' THEN
        UPDATE dbos_workflow_status SET updated_at = dbos_now(), attributes = dbos._merged(
            OLD.attributes, nullif(NEW.attributes, 'null'), attributes
        )
        WHERE workflow_uuid = w.workflow_uuid;
    ELSIF changed = '{priority}' THEN
        UPDATE dbos_workflow_status SET priority = NEW.priority
        WHERE workflow_uuid = w.workflow_uuid;
    ELSIF changed = '{was_forked_from}' THEN
        UPDATE dbos_workflow_status SET was_forked_from = true
        WHERE workflow_uuid = w.workflow_uuid;
    ELSIF OLD.status = 'DELAYED'
        AND changed <@ '{delay_until_epoch_ms,serialization,application_name}'
    THEN
        -- If no row is updated, a debouncing client starts a new workflow.
        IF w.status <> 'DELAYED' OR NOT (SELECT {{may_move}} FROM (SELECT w.*) locked) THEN
            RETURN NULL;
        ELSIF 'serialization' = ANY(changed) AND (w.from_client AND w.is_debounced) IS NOT TRUE THEN
            PERFORM dbos._refuse('A client can debounce only a workflow that a client debounced.');
        END IF;
        UPDATE dbos_workflow_status SET updated_at = dbos_now(),
            delay_until_epoch_ms = NEW.delay_until_epoch_ms,
            application_name = NEW.application_name,
            serialization = coalesce(nullif(NEW.serialization, OLD.serialization), serialization)
        WHERE workflow_uuid = w.workflow_uuid;
        PERFORM dbos._announce_work();
    ELSIF NEW.status = 'CANCELLED' AND changed && '{status,completed_at,queue_name}' THEN
        PERFORM dbos._client_cancel(w);
    ELSIF NEW.status = 'ENQUEUED' AND changed && '{
        status, queue_name, queue_partition_key, deduplication_id, recovery_attempts,
        started_at_epoch_ms, workflow_deadline_epoch_ms
    }' THEN
        PERFORM dbos._client_resume(w, new_queue, new_partition);
    ELSE
        PERFORM dbos._refuse(format(
            'A client cannot change a workflow''s %s.', array_to_string(changed, ', ')
        ));
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER on_update INSTEAD OF UPDATE ON dbos.workflow_status
FOR EACH ROW EXECUTE FUNCTION dbos._on_update();

-- A client looks for a workflow's children after it has deleted the workflow. So the children keep
-- their parent until the client commits, and this table holds the deleted ids until then.
CREATE TABLE dbos._deleted (workflow_uuid text PRIMARY KEY);

CREATE FUNCTION dbos._on_delete() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    live boolean;
BEGIN
    SELECT target_status IN {{live}} INTO live
    FROM {{delete}}(
        ids => json_build_array(OLD.workflow_uuid), detach_children => false,
        lease => coalesce((SELECT max(lease_ms) FROM dbos_workers), 0)
    );
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    INSERT INTO dbos._deleted VALUES (OLD.workflow_uuid) ON CONFLICT DO NOTHING;
    IF live THEN
        PERFORM dbos._announce_change();
    END IF;
    RETURN OLD;
END $$;

CREATE TRIGGER on_delete INSTEAD OF DELETE ON dbos.workflow_status
FOR EACH ROW EXECUTE FUNCTION dbos._on_delete();

CREATE FUNCTION dbos._after_delete() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    ids json := json_build_array(NEW.workflow_uuid);
BEGIN
    {{detach_children}};
    DELETE FROM dbos._deleted WHERE workflow_uuid = NEW.workflow_uuid;
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER after_delete AFTER INSERT ON dbos._deleted INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION dbos._after_delete();

-- A client's rewind begins with a DELETE of events: see reruns.sql. The row trigger is there
-- because a view's statement triggers fire only if the view has a row trigger too.
CREATE FUNCTION dbos._on_rewind() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('dbos_django.rewind', '2147483647', true);
    RETURN NULL;
END $$;

-- Returns the first step that the client's rewind has discarded so far, or NULL outside a rewind.
CREATE FUNCTION dbos._first_discarded_step() RETURNS int LANGUAGE sql
AS $$ SELECT nullif(current_setting('dbos_django.rewind', true), '')::int $$;

CREATE TRIGGER on_rewind BEFORE DELETE ON dbos.workflow_events
FOR EACH STATEMENT EXECUTE FUNCTION dbos._on_rewind();
CREATE TRIGGER on_delete INSTEAD OF DELETE ON dbos.workflow_events
FOR EACH ROW EXECUTE FUNCTION dbos._on_rewind();
