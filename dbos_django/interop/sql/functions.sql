-- These functions are for callers that have only SQL, such as triggers. Their parameters have the
-- same names and order as in DBOS.

CREATE FUNCTION dbos.enqueue_workflow(
    workflow_name text,
    queue_name text,
    positional_args json[] = '{}',
    named_args json = '{}',
    class_name text = NULL,
    config_name text = NULL,
    workflow_id text = NULL,
    app_version text = NULL,
    timeout_ms bigint = NULL,
    deadline_epoch_ms bigint = NULL,
    deduplication_id text = NULL,
    priority int = NULL,
    queue_partition_key text = NULL,
    authenticated_user text = NULL,
    authenticated_roles text = NULL,
    delay_until_epoch_ms bigint = NULL,
    application_name text = NULL,
    object_name text = NULL,
    object_id text = NULL
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    id text := coalesce(workflow_id, gen_random_uuid()::text);
    holder text;
BEGIN
    IF json_typeof(named_args) <> 'object' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'named_args must be a JSON object.';
    END IF;
    INSERT INTO dbos.workflow_status (
        workflow_uuid, status, name, queue_name, serialization, class_name, config_name,
        application_version, workflow_timeout_ms, workflow_deadline_epoch_ms, deduplication_id,
        priority, queue_partition_key, authenticated_user, authenticated_roles,
        delay_until_epoch_ms, application_name, object_name, object_id
    )
    VALUES (
        id, CASE WHEN delay_until_epoch_ms IS NULL THEN 'ENQUEUED' ELSE 'DELAYED' END,
        workflow_name, queue_name, 'portable_json', class_name, config_name,
        app_version, timeout_ms, deadline_epoch_ms, deduplication_id,
        coalesce(priority, 0), queue_partition_key, authenticated_user, authenticated_roles,
        delay_until_epoch_ms, application_name, object_name, object_id
    )
    ON CONFLICT (workflow_uuid) DO NOTHING;

    IF FOUND THEN
        INSERT INTO dbos.workflow_input (workflow_uuid, inputs)
        VALUES (id, json_build_object('positionalArgs', positional_args, 'namedArgs', named_args));
    ELSE
        SELECT w.name INTO holder FROM dbos.workflow_status w WHERE w.workflow_uuid = id;
        IF holder <> workflow_name THEN
            RAISE invalid_parameter_value USING MESSAGE =
                format('The id %L belongs to a workflow named %L. Choose another.', id, holder);
        END IF;
    END IF;
    RETURN id;
END $$;

CREATE FUNCTION dbos.send_message(
    destination_id text, message json, topic text = NULL, message_id text = NULL
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO dbos.notifications (message_uuid, destination_uuid, topic, message, serialization)
    VALUES (
        -- The same form as an idempotency key from Django or from a client.
        coalesce(message_id || '::' || destination_id, gen_random_uuid()::text),
        destination_id, coalesce(topic, '__null__topic__'), coalesce(message, 'null'),
        'portable_json'
    )
    ON CONFLICT DO NOTHING;
END $$;
