from django.db import migrations

from ..schema import CopyJournals


class Migration(migrations.Migration):
    dependencies = [("dbos_interop", "0002_guards"), ("dbos_django", "0010_journal")]
    operations = [CopyJournals()]
