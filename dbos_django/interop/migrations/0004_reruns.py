from django.db import migrations

from ..schema import AddReruns


class Migration(migrations.Migration):
    dependencies = [("dbos_interop", "0003_fork_journals"), ("dbos_django", "0016_redaction")]
    operations = [AddReruns()]
