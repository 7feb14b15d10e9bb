"""Reaches the workflows of a real DBOS application, through the tables of its system database.

The names that users import are in ``dbos_django.interop``. This package is the part that ``send``,
``gather``, the worker and the others build on.

- ``addresses`` says where a workflow is. ``tables`` has the SQL, and ``payloads`` reads its values.
- ``sessions`` connects to another database, and ``calls`` starts, sends and cancels exactly once.
- ``watching`` reads on behalf of a wait, and ``polling`` wakes the workflows that are suspended.
"""
