"""The public calls, with each feature in one module or package together with its SQL.

Most calls are written once, as a private coroutine whose first parameter is a ``DurableCall``. At
the end of the module, ``blocking()`` and ``awaitable()`` turn it into the sync and async forms that
users call, such as ``send`` and ``asend``. The coroutine does its work through ``read``, ``write``
or ``wait`` in ``engine/operations.py``, which save and replay its checkpoint.

A new kind of wait is a subclass of ``engine.waiting.Wait``. ``events.py`` is a short example.
"""
