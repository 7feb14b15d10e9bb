"""The shop's workflows. Like `admin.py`, this is imported at start-up.

An invoice's dunning is a method of its model, in `project.models.invoices`.
"""

from project.support.workflows import chat
from project.workflows import abandoned, release_0_1
from project.workflows.orders import checkout
from project.workflows.reports import nightly_report

__all__ = ["abandoned", "chat", "checkout", "nightly_report", "release_0_1"]
