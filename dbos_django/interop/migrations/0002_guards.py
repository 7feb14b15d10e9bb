from django.db import migrations

from ..schema import AddGuards


class Migration(migrations.Migration):
    dependencies = [("dbos_interop", "0001_initial"), ("dbos_django", "0002_failures")]
    operations = [AddGuards()]
