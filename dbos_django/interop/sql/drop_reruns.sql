-- Dropping a function takes the triggers of reruns.sql with it.
DROP FUNCTION dbos._note_discarded_step, dbos._on_delete_message, dbos._copy_messages CASCADE;
