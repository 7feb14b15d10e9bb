-- A client's role needs no rights on Django's tables: triggers run as the schema's owner, and
-- nobody else can call the functions behind them. Each function finds the tables whatever its
-- caller's search path is.
DO $$
DECLARE
    f record;
    home regnamespace :=
        (SELECT relnamespace FROM pg_class WHERE oid = 'dbos_workflow_status'::regclass);
BEGIN
    FOR f IN
        SELECT oid::regprocedure AS signature, proname, prorettype FROM pg_proc
        WHERE pronamespace = {{namespace}} AND proname <> 'client_format'
    LOOP
        EXECUTE format(
            'ALTER FUNCTION %s SECURITY %s SET search_path = pg_catalog, %s, pg_temp',
            f.signature,
            CASE WHEN f.prorettype = 'trigger'::regtype THEN 'DEFINER' ELSE 'INVOKER' END,
            home
        );
        IF starts_with(f.proname, '_') THEN
            EXECUTE format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', f.signature);
        END IF;
    END LOOP;
END $$;
