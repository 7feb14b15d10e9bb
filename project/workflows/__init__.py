"""The shop's workflows. Like `admin.py`, this is imported at start-up."""

from project.workflows.approvals import approval
from project.workflows.invoices import dunning
from project.workflows.mail import send_email
from project.workflows.orders import checkout, ship
from project.workflows.reports import nightly_report

__all__ = ["approval", "checkout", "dunning", "nightly_report", "send_email", "ship"]
