"""Runs a workflow again from one of its steps: as a copy (fork) or in place (rewind)."""
