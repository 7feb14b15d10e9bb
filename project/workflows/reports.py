"""A schedule: each night's report runs once, however many workers there are."""

from datetime import datetime, timedelta

from django.db.models import Count, Sum

import dbos_django as dbos
from project.models import Order, SalesReport
from project.workflows.mail import OWNER, send_email


@dbos.schedule("30 2 * * *", catch_up="all")
@dbos.workflow(name="shop.nightly_report")
def nightly_report(tick: datetime) -> None:
    # Counting from the tick, not from now, keeps a late run's figures right.
    summary = add_up_sales(tick)
    send_email.start(OWNER, f"Sales until {tick:%Y-%m-%d %H:%M}", summary)


@dbos.transaction
def add_up_sales(until: datetime) -> str:
    sales = Order.objects.filter(
        status=Order.Status.SHIPPED, placed_at__gte=until - timedelta(days=1), placed_at__lt=until
    )
    totals = sales.aggregate(orders=Count("pk"), revenue=Sum("total", default=0))
    report, _ = SalesReport.objects.update_or_create(until=until, defaults=totals)
    return f"Orders shipped: {report.orders}. Revenue: ${report.revenue}."
