"""Only the steps import this."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import pydantic


@dataclass
class Quote:
    cents: int


class Tier(enum.Enum):
    GOLD = 1


class Pair(NamedTuple):
    left: int


class Buyer(pydantic.BaseModel):
    name: str


class Declined(Exception):
    pass
