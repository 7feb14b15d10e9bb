-- A client's cancel, resume, amendments and delete. OLD is the row as the client's statement saw
-- it, so it tells only what the client means. What happens depends on the row once it is locked.

-- Running steps are aborted, and whoever waits in memory looks again.
CREATE FUNCTION dbos._announce_change() RETURNS void LANGUAGE sql
AS $$ SELECT pg_notify('dbos', 'client:wa* ') $$;

CREATE FUNCTION dbos._client_cancel(w dbos_workflow_status) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ids text := json_build_array(w.workflow_uuid);
BEGIN
    -- A client that cancels a tree takes the undo that it has just set off for a child.
    IF w.status NOT IN ('ENQUEUED', 'DELAYED', 'PENDING', 'SUSPENDED') OR w.name = 'dbos.undo' THEN
        RETURN;
    END IF;
    PERFORM dbos._cancel(ids => ids, reason => NULL);
    PERFORM dbos._enqueue_undo(
        ids => ids,
        unsettled => CASE WHEN w.status = 'PENDING' THEN ids ELSE '[]' END,
        -- A worker with no row has stopped or been declared dead, so there is no step to wait for.
        lease => coalesce((SELECT lease_ms FROM dbos_workers WHERE id = w.executor_id), 0)::text
    );
    PERFORM dbos._announce_change();
END $$;

CREATE FUNCTION dbos._client_resume(w dbos_workflow_status, queue text, partition_key text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ids text := json_build_array(w.workflow_uuid);
BEGIN
    IF w.status IN ('SUCCESS', 'ERROR') THEN
        RETURN;
    ELSIF w.undo_id IS NOT NULL THEN
        PERFORM dbos._refuse(format(
            'The workflow %L cannot be resumed, because %L undoes its steps. '
            'Fork it from step 1 instead.', w.workflow_uuid, w.undo_id
        ));
    END IF;
    IF queue IS NOT NULL THEN
        PERFORM dbos._check_destination(queue, coalesce(partition_key, w.queue_partition_key));
        PERFORM dbos._leave_queue(ids => ids, queue => queue);
    END IF;
    PERFORM dbos._requeue(ids => ids, queue => queue, "partition" => partition_key);
    BEGIN
        PERFORM dbos._retake_keys(ids => ids);
    EXCEPTION WHEN unique_violation THEN -- A start has just won the key.
    END;
    PERFORM dbos._announce_change();
END $$;

-- Applies the difference between two objects to a third, so that concurrent merges all count.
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
BEGIN
    -- After a send, a client hurries the receiver. The send's wake-up does that without a lock.
    IF changed = '{}' OR (OLD.status = 'SUSPENDED' AND changed = '{delay_until_epoch_ms}') THEN
        RETURN NEW;
    END IF;
    SELECT * INTO w FROM dbos_workflow_status WHERE workflow_uuid = OLD.workflow_uuid
    FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;

    IF changed = '{attributes}' THEN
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
        -- A debouncer starts a new workflow if this one has left.
        IF w.status <> 'DELAYED' OR w.reason = 'settling' THEN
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
        PERFORM dbos._client_resume(
            w,
            nullif(nullif(NEW.queue_name, OLD.queue_name), '_dbos_internal_queue'),
            nullif(nullif(NEW.queue_partition_key, OLD.queue_partition_key), '')
        );
    ELSE
        PERFORM dbos._refuse(format(
            'A client cannot change a workflow''s %s.', array_to_string(changed, ', ')
        ));
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER on_update INSTEAD OF UPDATE ON dbos.workflow_status
FOR EACH ROW EXECUTE FUNCTION dbos._on_update();

-- A client finds a workflow's children after it has deleted the workflow. So those that it leaves
-- become roots only at its commit, and until then their parents' ids are here.
CREATE TABLE dbos._deleted (workflow_uuid text PRIMARY KEY);

CREATE FUNCTION dbos._on_delete() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    w dbos_workflow_status;
    live boolean;
BEGIN
    SELECT * INTO w FROM dbos_workflow_status WHERE workflow_uuid = OLD.workflow_uuid FOR UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    live := w.status IN ('ENQUEUED', 'DELAYED', 'PENDING', 'SUSPENDED');
    PERFORM dbos._delete(ids => json_build_array(w.workflow_uuid)::text);
    PERFORM dbos._tell_waiters(gone => json_build_array(json_build_object(
        'id', w.workflow_uuid, 'live', live, 'awaited', w.awaited, 'parent', w.parent_workflow_id
    ))::text);
    INSERT INTO dbos._deleted VALUES (w.workflow_uuid) ON CONFLICT DO NOTHING;
    IF live THEN
        PERFORM dbos._announce_change();
    END IF;
    RETURN OLD;
END $$;

CREATE TRIGGER on_delete INSTEAD OF DELETE ON dbos.workflow_status
FOR EACH ROW EXECUTE FUNCTION dbos._on_delete();

CREATE FUNCTION dbos._after_delete() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM dbos._orphan(ids => json_build_array(NEW.workflow_uuid)::text);
    DELETE FROM dbos._deleted WHERE workflow_uuid = NEW.workflow_uuid;
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER after_delete AFTER INSERT ON dbos._deleted INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION dbos._after_delete();

-- A client's rewind drops unread messages, and cannot be told from a resume by its update. It is
-- known by its first statement. A view's statement triggers fire only if it has a row trigger too.
CREATE FUNCTION dbos._on_rewind() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM dbos._refuse('A client cannot rewind a workflow. Fork it, or rewind it from Django.');
END $$;

CREATE TRIGGER on_rewind BEFORE DELETE ON dbos.workflow_events
FOR EACH STATEMENT EXECUTE FUNCTION dbos._on_rewind();
CREATE TRIGGER on_delete INSTEAD OF DELETE ON dbos.workflow_events
FOR EACH ROW EXECUTE FUNCTION dbos._on_rewind();
