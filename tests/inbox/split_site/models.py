from uuid import uuid4

from django.contrib.auth.base_user import AbstractBaseUser
from django.db import models


class Member(AbstractBaseUser):
    """It has no groups, no ``is_staff`` and no column for ``is_active``."""

    id = models.UUIDField(primary_key=True, default=uuid4)
    address = models.EmailField(unique=True)

    USERNAME_FIELD = EMAIL_FIELD = "address"
