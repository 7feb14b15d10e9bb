"""The public calls, with each feature in one module or package together with its SQL.

Most calls are written once, as a private coroutine whose first parameter is a ``DurableCall``. At
the end of the module, ``sync_form()`` and ``async_form()`` turn it into the two functions that
users call, such as ``send`` and ``asend``. The coroutine does its work through ``read``, ``write``
or ``wait`` in ``engine/operations.py``, which save and replay its checkpoint.

To add a kind of wait, follow the checklist in CONTRIBUTING.md.
"""
