"""Retries a failed workflow: continues it from its failure, under the same id.

``retrying`` decides which workflows of a tree are retried, ``traces`` finds the checkpoints that
each failure came from, and ``reopening`` removes those from the history.
"""
