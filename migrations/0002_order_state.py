"""Lets an order and an invoice hold the state that only their workflows used to have."""

from decimal import Decimal

import django.core.validators
import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("shop", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="invoice",
            name="declines",
            field=models.PositiveSmallIntegerField(db_default=0, editable=False),
        ),
        migrations.AddField(
            model_name="order",
            name="confirmation",
            field=models.BooleanField(null=True, verbose_name="confirmed"),
        ),
        migrations.AddField(
            model_name="order",
            name="decision",
            field=models.BooleanField(null=True, verbose_name="approved"),
        ),
        migrations.AddField(
            model_name="order",
            name="reopenings",
            field=models.PositiveSmallIntegerField(
                db_default=0,
                help_text="How often an operator has run it again after it was cancelled.",
            ),
        ),
        migrations.AddField(
            model_name="order",
            name="report",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="sales",
                to="shop.salesreport",
            ),
        ),
        migrations.AddField(
            model_name="order",
            name="shipped_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="order",
            name="submission",
            field=models.UUIDField(
                help_text="The same if the order form is sent twice.", null=True, unique=True
            ),
        ),
        migrations.AlterField(
            model_name="invoice",
            name="amount",
            field=models.DecimalField(
                decimal_places=2,
                max_digits=10,
                validators=[django.core.validators.MinValueValidator(Decimal("0.01"))],
            ),
        ),
        migrations.AlterField(
            model_name="order",
            name="customer",
            field=models.UUIDField(db_index=True, help_text="Kept in a cookie of the customer's."),
        ),
        migrations.AlterField(
            model_name="salesreport",
            name="orders",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AlterField(
            model_name="salesreport",
            name="revenue",
            field=models.DecimalField(decimal_places=2, default=0, max_digits=14),
        ),
        migrations.AlterField(
            model_name="salesreport",
            name="until",
            field=models.DateTimeField(unique=True),
        ),
    ]
