"""A backend for Django's ``TASKS`` setting, on which each task is a workflow."""

from .backend import DurableBackend

__all__ = ["DurableBackend"]
