"""The calls that cancel, resume, delete or amend a workflow from outside it."""
