"""Starts workflows. ``starter`` holds the rules, and ``inserts`` holds the SQL."""
