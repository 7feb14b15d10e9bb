"""Queues, which decide the order and the rate at which waiting workflows run.

- ``limits`` declares a queue in code, with ``dbos.Queue``.
- ``run_time`` is ``dbos.queues``, which changes queues at run time. Its SQL is in ``queue_rows``.
- ``claiming`` is how a worker takes work from a queue. Its SQL is in ``claims`` and ``usage``.
- ``snapshots`` finds the queues that have work. It shares ``waiting_work`` with ``claims``.
- ``bookmarks`` keeps claims fast while an old snapshot is open.
"""
