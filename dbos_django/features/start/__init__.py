"""Starts workflows. ``starter`` holds the rules, and ``inserts`` holds the SQL.

``local_start`` starts a called child in its parent's process, and ``spool`` holds the rows of a
large ``start_many()``.
"""
