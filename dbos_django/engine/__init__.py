"""This package runs one workflow: it replays the history, runs new steps and suspends for waits.

Start with ``runner``, which takes a ``WorkflowRun`` (``run``) through the workflow's body to a
``RunResult`` (``run_results``). To write a feature, read ``operations``: every durable call is
built from its ``read``, ``write`` and ``wait``.

- What a run starts from: ``definitions``, ``claim``, ``host`` and ``code_digest``.
- Durable calls: ``durable_call``, ``scope``, ``run_transactions``, ``batched_calls``,
  ``outcomes``, ``references``, ``local_children`` and ``lock_keys``.
- Steps: ``step_runner``, ``attempts``, ``backoff``, ``idempotency``, ``step_threads``,
  ``isolation`` and ``wrapped_async``. Their timeouts: ``alarms`` and ``abandoned``. The stream
  values that they write: ``drafts`` and ``draft_writes``.
- History and replay: ``checkpoints``, ``histories``, ``large_reads``, ``quick_replay``,
  ``fingerprints`` and ``dry_run``.
- Waits: ``waiting``, ``suspending``, ``shared_poller`` and ``wakeups``.
- Async workflows: ``event_loop``, ``pending_calls``, and for tasks and timers ``body_scheduler``,
  ``arrivals``, ``body_loop``, ``body_tasks``, ``async_generators``, ``call_runner``, ``journal``
  and ``turns``.
- Refusing code that would not replay the same way: ``guards`` and ``thread_origins``.
- The end of a run: ``error_results``, ``failure_log``, ``forced_unwind``, ``frames``, ``endings``,
  ``releases`` and ``reporting``.

The logic is written once, as coroutines. An async workflow awaits them on an event loop. A sync
workflow runs them on its own thread, where they block instead of yielding (see ``durable_call``).
"""
