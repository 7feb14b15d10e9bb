"""This package runs one workflow: it replays the history, runs new steps and suspends for waits.

Start with ``runner``, which takes a ``WorkflowRun`` (``run``) through the workflow's body to a
``RunResult`` (``run_results``). To write a feature, read ``operations``: every durable call is
built from its ``read``, ``write`` and ``wait``.

- What a run starts from: ``definitions``, ``claim``, ``host`` and ``code_digest``.
- Durable calls: ``durable_call``, ``scope``, ``run_transactions`` and ``outcomes``.
- Steps: ``step_runner``, ``attempts`` and ``idempotency``.
- History and replay: ``checkpoints``, ``large_reads``, ``fingerprints`` and ``dry_run``.
- Waits: ``waiting``, ``suspending``, ``shared_poller`` and ``wakeups``.
- Async workflows: ``event_loop``, ``pending_calls``, and for tasks and timers ``body_scheduler``,
  ``arrivals``, ``body_loop``, ``body_tasks``, ``async_generators``, ``call_runner``, ``journal``
  and ``turns``.
- Refusing code that would not replay the same way: ``guards`` and ``thread_origins``.
- The end of a run: ``error_results``, ``failure_log``, ``forced_unwind``, ``endings``, ``releases``
  and ``reporting``.

The logic is written once, as coroutines. An async workflow awaits them on an event loop. A sync
workflow runs them on its own thread, where they block instead of yielding (see ``durable_call``).
"""
