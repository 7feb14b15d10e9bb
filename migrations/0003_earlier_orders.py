"""Fills in the new fields of the orders that exist already."""

from datetime import timedelta

from django.db import migrations
from django.db.models import CharField, F, Value
from django.db.models.functions import Concat


def fill(apps, schema_editor):
    orders = apps.get_model("shop", "Order").objects
    orders.filter(status="shipped").update(shipped_at=F("placed_at"), confirmation=True)

    # A large order that has been charged was approved.
    references = apps.get_model("shop", "Charge").objects.values("reference")
    large = orders.filter(total__gte=500)
    named = large.annotate(reference=Concat(Value("order-"), "pk", output_field=CharField()))
    named.filter(reference__in=references).update(decision=True)

    # A report used to count the shipped orders that were placed in its 24 hours. If more of them
    # have shipped since, it missed the latest, and the next report counts those.
    for report in apps.get_model("shop", "SalesReport").objects.order_by("until"):
        day = (report.until - timedelta(days=1), report.until)
        counted = orders.filter(shipped_at__range=day).order_by("placed_at")[: report.orders]
        orders.filter(pk__in=counted, report=None).update(report=report)


class Migration(migrations.Migration):
    dependencies = [("shop", "0002_order_state")]

    operations = [migrations.RunPython(fill, migrations.RunPython.noop)]
