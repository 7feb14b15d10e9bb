DROP FUNCTION dbos._copy_journals() CASCADE;
