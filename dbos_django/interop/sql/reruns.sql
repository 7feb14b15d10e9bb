-- These carry out a client's rewind, and give a client's fork the messages of its source.
--
-- A client rewinds with a DELETE for each view, and then an UPDATE that looks like a resume. The
-- deletes remove nothing here. The first shows that a rewind has begun (see _on_rewind), and the
-- one of the steps shows from where. The UPDATE then has the engine make the whole rewind.

CREATE FUNCTION dbos._note_discarded_step() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF OLD.function_id < dbos._first_discarded_step() THEN
        PERFORM set_config('dbos_django.rewind', OLD.function_id::text, true);
    END IF;
    RETURN NULL;
END $$;

-- Triggers fire in the order of their names, and this one must come before keep_row.
CREATE TRIGGER discard_step INSTEAD OF DELETE ON dbos.operation_outputs
FOR EACH ROW EXECUTE FUNCTION dbos._note_discarded_step();

-- A client's rewind would drop messages that the workflow must receive again.
CREATE FUNCTION dbos._on_delete_message() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF dbos._first_discarded_step() IS NOT NULL THEN
        RETURN NULL;
    END IF;
    DELETE FROM dbos_notifications WHERE message_uuid = OLD.message_uuid;
    RETURN CASE WHEN FOUND THEN OLD END;
END $$;

CREATE TRIGGER on_delete INSTEAD OF DELETE ON dbos.notifications
FOR EACH ROW EXECUTE FUNCTION dbos._on_delete_message();

-- Returns the restart point that reuses the workflow's checkpoints before this step, and no more.
CREATE FUNCTION dbos._restart_point(id text, before int) RETURNS int LANGUAGE sql STABLE AS $$
    SELECT coalesce(max(function_id), 0) + 1 FROM dbos_operation_outputs
    WHERE workflow_uuid = id AND function_id < before
$$;

-- As in a cancel from Django, each row is locked before its children are read.
CREATE FUNCTION dbos._cancel_tree(root text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    w dbos_workflow_status;
BEGIN
    SELECT * INTO w FROM dbos_workflow_status WHERE workflow_uuid = root FOR NO KEY UPDATE;
    IF FOUND THEN
        PERFORM dbos._client_cancel(w);
        PERFORM dbos._cancel_tree(workflow_uuid) FROM dbos_workflow_status
        WHERE parent_workflow_id = root AND name NOT IN ({{undo_workflow}}, {{unlock_workflow}});
    END IF;
END $$;

CREATE FUNCTION dbos._client_rewind(
    rewound dbos_workflow_status, new_queue text, new_partition text, new_version text
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ids json := json_build_array(rewound.workflow_uuid);
    restart int := dbos._restart_point(rewound.workflow_uuid, dbos._first_discarded_step());
    points json := json_build_array(json_build_object(
        'source', rewound.workflow_uuid, 'id', rewound.workflow_uuid, 'step', restart
    ));
BEGIN
    PERFORM set_config('dbos_django.rewind', '', true);
    IF rewound.name = {{undo_workflow}} THEN
        PERFORM dbos._refuse('A client cannot rewind dbos.undo. Retry it from Django.');
    END IF;
    PERFORM dbos._check_not_redacted(rewound);
    PERFORM dbos._refuse(refusal) FROM ({{rewind_refusal}}) refusals;
    PERFORM dbos._check_not_undone(rewound.workflow_uuid, restart - 1, 'Rewind');
    PERFORM dbos._check_intact(rewound.workflow_uuid, 0, restart - 1, 'Rewind');
    PERFORM dbos._check_destination(new_queue, coalesce(new_partition, rewound.queue_partition_key));
    PERFORM dbos._cancel_tree(child) FROM ({{children_started_from}}) children;
    PERFORM {{rewind}}(
        ids => ids, points => points, queue => new_queue, "partition" => new_partition,
        version => new_version, keep_keys => false, timeout_ms => NULL, deadline => NULL
    );
    PERFORM dbos._announce_work();
END $$;

-- Which messages a fork has received already depends on its steps, which a client copies last. So
-- this runs when the client commits. The source has been locked since the fork was inserted.
CREATE FUNCTION dbos._copy_messages() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    WITH point AS MATERIALIZED (
        SELECT forked_from AS source, workflow_uuid AS id,
            dbos._restart_point(workflow_uuid, 2147483647) AS step
        FROM dbos_workflow_status WHERE workflow_uuid = NEW.workflow_uuid
    )
    {{copy_messages}}
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER dbos_client_fork AFTER INSERT ON dbos_workflow_status INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.from_client AND NEW.forked_from IS NOT NULL)
EXECUTE FUNCTION dbos._copy_messages();
