"""Streams: sequences of values that a workflow appends under a key, and others read in order.

Each value is a row in ``dbos_streams``. Its offset is its position, which counts from 0 with no
gaps. Closing a stream appends a special last value, ``STREAM_CLOSED``. A value that a step wrote is
*discarded* if the step runs again (see ``engine/drafts.py``). It keeps its offset.

- ``writing`` and ``reading`` have the public calls.
- ``pages`` reads the table, and ``cursor`` is one reader's place in a stream.
- ``shared_reader`` serves all of a process's async readers on one connection.
- ``response`` sends a stream to a browser.
"""
