import django.core.validators
import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Charge",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("key", models.CharField(unique=True)),
                ("reference", models.CharField(db_index=True)),
                ("amount", models.DecimalField(decimal_places=2, max_digits=10)),
                ("requests", models.PositiveIntegerField(default=0)),
                ("captured", models.BooleanField(default=False)),
                ("refunded", models.BooleanField(default=False)),
            ],
        ),
        migrations.CreateModel(
            name="Invoice",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("email", models.EmailField(max_length=254)),
                (
                    "amount",
                    models.DecimalField(
                        decimal_places=2,
                        max_digits=10,
                        validators=[django.core.validators.MinValueValidator(0)],
                    ),
                ),
                (
                    "card",
                    models.CharField(
                        choices=[
                            ("good", "A good card"),
                            ("flaky", "A card that times out twice"),
                            ("declined", "A card that is declined"),
                        ],
                        default="declined",
                    ),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("overdue", "Overdue"),
                            ("paid", "Paid"),
                            ("written_off", "Written Off"),
                        ],
                        default="overdue",
                        editable=False,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Product",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=100)),
                ("description", models.CharField(blank=True, max_length=200)),
                (
                    "picture",
                    models.CharField(
                        choices=[
                            ("beans", "Beans"),
                            ("mug", "Mug"),
                            ("kettle", "Kettle"),
                            ("machine", "Machine"),
                        ],
                        default="beans",
                    ),
                ),
                (
                    "price",
                    models.DecimalField(
                        decimal_places=2,
                        max_digits=8,
                        validators=[django.core.validators.MinValueValidator(0)],
                    ),
                ),
                ("stock", models.PositiveIntegerField()),
            ],
            options={
                "ordering": ["price"],
            },
        ),
        migrations.CreateModel(
            name="SalesReport",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("until", models.DateTimeField(unique=True, verbose_name="24 hours until")),
                ("orders", models.PositiveIntegerField()),
                ("revenue", models.DecimalField(decimal_places=2, max_digits=14)),
            ],
            options={
                "ordering": ["-until"],
            },
        ),
        migrations.CreateModel(
            name="Order",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "customer",
                    models.UUIDField(db_index=True, help_text="Kept in the customer's session."),
                ),
                ("email", models.EmailField(max_length=254)),
                (
                    "quantity",
                    models.PositiveSmallIntegerField(
                        default=1,
                        validators=[
                            django.core.validators.MinValueValidator(1),
                            django.core.validators.MaxValueValidator(10),
                        ],
                    ),
                ),
                ("total", models.DecimalField(decimal_places=2, max_digits=10)),
                (
                    "card",
                    models.CharField(
                        choices=[
                            ("good", "A good card"),
                            ("flaky", "A card that times out twice"),
                            ("declined", "A card that is declined"),
                        ],
                        default="good",
                    ),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("placed", "Placed"),
                            ("reserved", "Reserved"),
                            ("shipped", "Shipped"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="placed",
                    ),
                ),
                ("tracking_code", models.CharField(blank=True)),
                ("placed_at", models.DateTimeField(auto_now_add=True)),
                (
                    "product",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, to="shop.product"
                    ),
                ),
            ],
            options={
                "ordering": ["-pk"],
            },
        ),
    ]
