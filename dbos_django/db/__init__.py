"""Database plumbing that knows nothing about any one feature.

Lock order: a queue's advisory lock, then status rows, then whatever hangs off a status row.
Background work never waits for a status row. It skips the row and comes back, so that a view which
holds one delays that workflow alone.
"""
