"""Answers read-only questions about workflows, queues and workers.

The admin, the commands and the metrics share these modules, so that they give the same answers.
"""
