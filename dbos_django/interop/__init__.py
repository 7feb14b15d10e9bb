"""An optional app: a ``dbos`` schema through which stock DBOS clients use the workflows."""
