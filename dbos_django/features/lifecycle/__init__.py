"""Cancelling, resuming, deleting and amending workflows from outside their runs."""
