"""This optional app adds a ``dbos`` schema, through which stock DBOS clients use the workflows."""
