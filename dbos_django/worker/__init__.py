"""This package is the worker: what ``manage.py runworkflows`` runs.

A worker is one *supervisor* process and the *executor* processes that it forks.

- The supervisor runs none of the project's code. It keeps the worker's lease (``heartbeat``), and
  starts, watches and replaces executors. Start reading at ``supervisor``.
- An executor claims workflows (``queue_poller``), runs them (``run_pool``) and saves their writes
  in batches (``checkpoint_writer``, ``outcome_writer``). Start reading at ``executor``.
- The two share a few numbers through memory (``board``), so neither ever waits for the other.
"""
