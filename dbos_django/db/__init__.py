"""This package talks to Postgres. It knows nothing about any one feature.

Start with ``statements``, which defines a named SQL ``Statement`` and the ``Database`` that runs
one. Then read ``ownership``, the check that stops a worker from saving a workflow that it has lost.

- ``django_connection``, ``prepared`` and ``worker_connection`` are the three kinds of ``Database``.
  The last two send their queries through ``libpq``.
- ``transactions`` retries a transaction after a conflict or a broken connection.
- ``thread_connections`` looks after Django's connections on a worker's threads. In an executor
  they get their sessions from a pool: see ``borrowing``, ``step_sessions`` and ``session_pool``.
- ``functions`` defines the database functions, which do a call's work in one round trip.
- ``notifications`` and ``wake_events`` tell waiting code that something has changed.
- ``advisory_locks`` locks names, such as a queue's.
- ``clock`` reads the database's time, and ``planner`` keeps bulk operations on their indexes.

To avoid deadlocks, all code takes locks in the same order: a queue's advisory lock, then workflows'
status rows, then the rows that belong to those workflows. Background work never waits for a status
row. It skips a locked row and comes back later, so a view that holds a row delays only that
workflow.
"""
