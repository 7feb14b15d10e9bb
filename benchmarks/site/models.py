from typing import ClassVar, Self

from django.db import models


class Entry(models.Model):
    number: "models.IntegerField[int, int]" = models.IntegerField()

    objects: ClassVar[models.Manager[Self]] = models.Manager()

    class Meta:
        db_table = "entries"

    def __str__(self) -> str:
        return f"entry {self.number}"
