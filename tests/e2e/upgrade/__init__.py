"""A project that runs on a released version of dbos_django first, and on today's after that.

Both versions import ``workflows``, ``tasks``, ``values`` and ``load``, and a release imports
``fill``. So these modules use only the names that the manual shows.
"""
