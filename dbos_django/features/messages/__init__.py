"""Messages: values that any code can send to a workflow, optionally on a named topic.

A message is a row in ``dbos_notifications``. ``sending`` inserts it, and ``receiving`` lets the
workflow's own body take it. ``topics`` has what both need to name a topic.
"""
