"""The tables that steps read and write."""

from typing import ClassVar, Self

from django.db import models


class Account(models.Model):
    name: "models.CharField[str, str]" = models.CharField(max_length=100)

    objects: ClassVar[models.Manager[Self]] = models.Manager()

    def __str__(self) -> str:
        return self.name


class Entry(models.Model):
    number: "models.IntegerField[int, int]" = models.IntegerField()

    objects: ClassVar[models.Manager[Self]] = models.Manager()

    class Meta:
        db_table = "entries"

    def __str__(self) -> str:
        return f"entry {self.number}"
