"""Schedules, which start a workflow at each time that a cron expression names.

Each such time is a *tick*, and to *fire* a tick is to start its workflow.

- ``declaring`` has ``@schedule``, and checks a schedule's definition.
- ``editing`` is ``dbos.schedules``, which creates and changes schedules at run time.
- ``info`` has what those calls return.
- ``timings`` checks the options that say when a schedule fires, and keeps overrides of them.
- ``ticks`` works out which ticks are due, and starts their workflows.
- ``backfill_ticks`` decides which past ticks a backfill starts.
- ``schedule_rows`` has the queries with which ``worker/scheduler.py`` finds due schedules.
"""
