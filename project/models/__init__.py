"""The shop's models."""

from project.gateway import Card, Charge
from project.models.invoices import Invoice
from project.models.orders import APPROVAL_THRESHOLD, Order, Product, SalesReport

__all__ = ["APPROVAL_THRESHOLD", "Card", "Charge", "Invoice", "Order", "Product", "SalesReport"]
