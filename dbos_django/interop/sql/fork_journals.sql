-- An async body can reuse its steps only together with its journal, of which clients know nothing.
-- The steps that a statement copies are noted in dbos._copied, and the journal follows when it ends.

CREATE FUNCTION dbos._copy_journals() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    WITH noted AS (DELETE FROM dbos._copied WHERE "offset" < 0 RETURNING *),
    point AS (SELECT fork, 1 - min("offset") AS step FROM noted GROUP BY fork)
    INSERT INTO dbos_journal (workflow_uuid, number, function_id, entries)
    SELECT fork, number, function_id, entries
    FROM point, LATERAL (
        SELECT * FROM dbos_journal WHERE workflow_uuid = dbos._source_of(fork) OFFSET 0
    ) stored
    WHERE {{keeps_journal}}
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;

CREATE TRIGGER after_insert AFTER INSERT ON dbos.operation_outputs
FOR EACH STATEMENT EXECUTE FUNCTION dbos._copy_journals();
