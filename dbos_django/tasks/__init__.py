"""A backend for Django's ``TASKS`` setting, which runs each task as a workflow.

``backend`` enqueues tasks and looks them up, ``running`` runs one in a worker, and ``results``
converts a workflow's row to Django's ``TaskResult``.
"""

from .backend import DurableBackend

__all__ = ["DurableBackend"]
