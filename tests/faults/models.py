"""The ledger. Nothing in it is unique, so that a repeated effect stays to be found."""

from django.db import models


class Order(models.Model):
    """A workflow that the client started, and how it must end if nobody interferes."""

    id = models.TextField(primary_key=True, db_collation="C")
    status = models.TextField()
    result = models.TextField()
    labels = models.TextField(null=True)


class Touch(models.Model):
    """Written before an operator acts on an order's family: its children, forks and undos."""

    family = models.TextField(db_collation="C", db_index=True)
    action = models.TextField()


class Entry(models.Model):
    """One run of a step's function. The step returns the token."""

    token = models.TextField(primary_key=True, db_collation="C")
    exactly_once = models.BooleanField()
    workflow = models.TextField(db_collation="C")
    run_key = models.TextField(db_collation="C")
    step = models.IntegerField()
    claim = models.IntegerField()
    label = models.TextField(db_collation="C")
    # The token that the workflow had got from an earlier step.
    saw = models.TextField(null=True, db_collation="C")
    at = models.DateTimeField(
        db_default=models.Func(function="clock_timestamp", output_field=models.DateTimeField())
    )


class Account(models.Model):
    balance = models.IntegerField(default=0)


class Meter(models.Model):
    """A row that exclusive workflows read, and add one to in a later step."""

    value = models.IntegerField(default=0)


class Overtaking(models.Model):
    """A compensation found an attempt of its workflow still running. Times are Unix seconds."""

    workflow = models.TextField()
    worker = models.TextField()
    began = models.FloatField()
    at = models.DateTimeField(
        db_default=models.Func(function="clock_timestamp", output_field=models.DateTimeField())
    )


class Sighting(models.Model):
    """Something that a trigger or a step noticed as it happened."""

    violation = models.BooleanField()
    what = models.TextField()
    workflow = models.TextField()
    number = models.BigIntegerField(null=True)

    class Meta:
        indexes = [
            models.Index(fields=["what"], condition=models.Q(violation=True), name="violations")
        ]
