"""A schedule: each night's report runs once, however many workers there are."""

from datetime import datetime

from django.db.models import Count, Sum

import dbos_django as dbos
from project.mail import OWNER, send_email
from project.models import Order, SalesReport


@dbos.schedule("30 2 * * *", catch_up="all")
@dbos.workflow(name="shop.nightly_report")
def nightly_report(tick: datetime) -> None:
    # Counting up to the tick, not up to now, keeps a late run's figures right.
    summary = add_up_sales(tick)
    send_email.start(OWNER, f"Sales until {tick:%Y-%m-%d %H:%M}", summary)


@dbos.transaction
def add_up_sales(until: datetime) -> str:
    report, _ = SalesReport.objects.get_or_create(until=until)
    # A span of time would miss an order that commits late. Marking the orders that have been
    # counted puts each in exactly one report.
    Order.objects.filter(report=None, shipped_at__lt=until).update(report=report)
    totals = report.sales.aggregate(orders=Count("pk"), revenue=Sum("total", default=0))
    SalesReport.objects.filter(pk=report.pk).update(**totals)
    return f"Orders shipped: {totals['orders']}. Revenue: ${totals['revenue']}."
