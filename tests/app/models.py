from django.db import models


class Effect(models.Model):
    """Something that test code did, where every process can see it."""

    key = models.TextField(db_index=True)
    value = models.JSONField(null=True)
    pid = models.IntegerField(null=True)


class Account(models.Model):
    name = models.TextField(unique=True)
    balance = models.IntegerField(default=0)
    parent = models.ForeignKey("self", null=True, on_delete=models.CASCADE)


class SavingsAccount(Account):
    pass
