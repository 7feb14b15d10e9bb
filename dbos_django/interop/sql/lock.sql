-- This locks the views for a migration. While the request waits behind a long transaction, every
-- other query waits behind the request. So it gives up after a moment, and asks again.
SET LOCAL statement_timeout = 0;
SET LOCAL lock_timeout = '100ms';
DO $$ BEGIN
    LOOP
        BEGIN
            LOCK TABLE dbos.workflow_status, dbos.workflow_input, dbos.workflow_output,
                dbos.operation_outputs, dbos.workflow_events, dbos.workflow_events_history,
                dbos.streams, dbos.notifications;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(0.2);
        END;
    END LOOP;
END $$;
SET LOCAL lock_timeout = DEFAULT;
