-- These triggers check the workflows and messages that a client inserts, and notify the workers.

CREATE FUNCTION dbos._refuse(why text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION '%', why USING ERRCODE = 'invalid_parameter_value';
END $$;

-- Postgres commits transactions that notify one at a time. To avoid that queue, only one open
-- transaction notifies. Workers find the others' work along with its work, or at their next poll.
CREATE FUNCTION dbos._announce_work() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF pg_try_advisory_xact_lock(1684172700, 0) THEN
        PERFORM pg_notify('dbos', 'client:w ');
    END IF;
END $$;

-- On a queue with limits for each partition, a workflow with no key would escape them. As in
-- check_destination(), a limit that was added to an existing queue demands no key.
CREATE FUNCTION dbos._check_destination(queue text, partition_key text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM dbos._refuse(format(
        'The queue %L has limits for each partition, so its workflows need a partition key.', queue
    ))
    FROM dbos_queues q
    WHERE q.name = queue AND partition_key IS NULL
        AND jsonb_strip_nulls(coalesce(q.declared, CASE WHEN NOT q.keys_optional THEN q.overrides END))
            ?| '{partition_concurrency,partition_rate_limit}';
END $$;

CREATE FUNCTION dbos._check_not_redacted(w dbos_workflow_status) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF w.redacted_at IS NOT NULL THEN
        PERFORM dbos._refuse(format(
            'The workflow %L has been redacted, so it cannot run again.', w.workflow_uuid
        ));
    END IF;
END $$;

CREATE FUNCTION dbos._on_enqueue() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    source dbos_workflow_status;
    why text := CASE
        WHEN NEW.status IS NULL OR NEW.status NOT IN ('ENQUEUED', 'DELAYED')
            THEN 'Only runworkflows runs workflows here. Enqueue the workflow with a DBOS client.'
        WHEN NEW.client_inputs IS NOT NULL
            THEN 'This DBOS client is too old: it does not use workflow_input. Upgrade it.'
        WHEN coalesce(NEW.client_object_name, NEW.client_object_id) IS NOT NULL
            THEN 'There are no durable objects here. Use a queue partition key.'
        WHEN NEW.client_serialization = 'js_superjson'
            THEN 'Django cannot read js_superjson. Use enqueuePortable().'
        WHEN NEW.name = {{undo_workflow}}
            THEN 'Only the engine starts dbos.undo. Cancel the workflow that is to be undone.'
        WHEN EXISTS (
            SELECT FROM unnest(ARRAY[NEW.workflow_uuid, NEW.name, NEW.queue_name]) word
            WHERE word IS NULL OR word !~ '\S' OR length(word) > 255
        ) THEN 'A workflow''s id, name and queue must each have from 1 to 255 characters.'
    END;
BEGIN
    IF why IS NOT NULL THEN
        PERFORM dbos._refuse(why);
    END IF;
    NEW.from_client := true;
    NEW.serialization := NEW.client_serialization;
    NEW.client_serialization := 'portable_json';
    NEW.queue_partition_key := nullif(NEW.queue_partition_key, '');

    IF NEW.forked_from IS NOT NULL THEN
        -- As in a fork from Django, the lock keeps the source still while its rows are copied.
        SELECT * INTO STRICT source FROM dbos_workflow_status WHERE workflow_uuid = NEW.forked_from
        FOR UPDATE;
        IF NEW.name IS DISTINCT FROM source.name THEN
            PERFORM dbos._refuse('A fork keeps the name of its source. Enqueue a new workflow.');
        END IF;
        PERFORM dbos._check_not_redacted(source);
        NEW.serialization := source.serialization;
        NEW.context := source.context;
        NEW.subjects := source.subjects;
        NEW.priority := source.priority;
        -- A client uses this name when it was given no queue. The fork then stays on its source's
        -- queue, so that the queue's limits still apply.
        IF NEW.queue_name = '_dbos_internal_queue' THEN
            NEW.queue_name := source.queue_name;
            NEW.queue_partition_key :=
                coalesce(NEW.queue_partition_key, source.queue_partition_key);
        END IF;
    ELSIF jsonb_typeof(NEW.attributes #> '{dbos.otelContext,traceparent}') = 'string' THEN
        NEW.context := json_build_object('dbos_django.observability.otel.Tracing', (
            SELECT json_object_agg(key, value)
            FROM jsonb_each_text(NEW.attributes -> 'dbos.otelContext') WHERE value IS NOT NULL
        ));
    END IF;

    PERFORM dbos._check_destination(NEW.queue_name, NEW.queue_partition_key);
    PERFORM dbos._announce_work();
    RETURN NEW;
END $$;

CREATE TRIGGER dbos_client_enqueue BEFORE INSERT ON dbos_workflow_status
FOR EACH ROW WHEN (NEW.from_client) EXECUTE FUNCTION dbos._on_enqueue();

CREATE FUNCTION dbos._on_send() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- A message that Django cannot read is refused here. Once stored, it would stop the receiver.
    IF NEW.serialization = 'py_pickle' THEN
        PERFORM dbos._refuse(
            'A pickle is never loaded. Give the client serializer=DBOSPortableJSONSerializer().'
        );
    ELSIF NEW.serialization = 'js_superjson' THEN
        PERFORM dbos._refuse(
            'Django cannot read js_superjson. Send with { serializationType: "portable" }.'
        );
    END IF;
    INSERT INTO dbos_wakeups (workflow_uuid) VALUES (NEW.destination_uuid);
    PERFORM dbos._announce_work();
    RETURN NULL;
END $$;

CREATE TRIGGER dbos_client_send AFTER INSERT ON dbos_notifications
FOR EACH ROW WHEN (NEW.from_client) EXECUTE FUNCTION dbos._on_send();
