from django.db import migrations

from ..schema import CreateSchema


class Migration(migrations.Migration):
    initial = True
    dependencies = [("dbos_django", "0001_initial")]
    operations = [CreateSchema()]
