"""Records what a confirmation page showed, so that the action can never do more than that.

An action works out a ``Plan`` twice with the same code: for its page, and again in the transaction
that makes the change. The page carries a ``Shown``, a compact form of its plan, in a hidden field.
The field needs no signature, since whoever alters it only confirms something that they may do.
"""

import json
from base64 import urlsafe_b64encode
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

FIELD = "shown"
_MARK_LENGTH = 8


@dataclass(kw_only=True)
class Plan:
    """A plan is what an action would do to its targets, the chosen objects that it applies to."""

    #: What is particular to a target, such as its restart point, by its primary key. If that is
    #: different on confirmation, the user has to look again.
    terms: dict[str, Any] = field(default_factory=dict)
    #: The counts that the page gives, such as of compensations. They may shrink, but not grow.
    amounts: dict[str, int] = field(default_factory=dict)
    #: The workflows that were not chosen, but change too. They are locked, checked for permission
    #: and logged like the targets, and their number may not grow either.
    relatives: list[str] = field(default_factory=list)
    #: Whatever else the preview needs.
    details: dict[str, Any] = field(default_factory=dict)


def _mark(*value: object) -> str:
    """Returns a short digest, so that even the largest selection fits into a form."""
    digest = blake2b(json.dumps(value, default=str, sort_keys=True).encode(), digest_size=6)
    return urlsafe_b64encode(digest.digest()).decode()


@dataclass(frozen=True)
class Shown:
    """This is what one confirmation page showed."""

    #: A mark for each chosen object, and another for each target together with its terms.
    marks: frozenset[str]
    amounts: dict[str, int]
    #: A mark for the values of the form's fields that the plan depends on.
    options: str

    @classmethod
    def of(cls, plan: Plan, chosen: list[str], targets: list[str], options: object) -> "Shown":
        marks = [*map(_mark, chosen), *(_mark(id, plan.terms.get(id)) for id in targets)]
        amounts = plan.amounts | {"relatives": len(plan.relatives)}
        return cls(frozenset(marks), amounts, _mark(options))

    @classmethod
    def parse(cls, text: str) -> "Shown":
        """Reads the hidden field. A damaged one counts as a page that showed nothing."""
        try:
            marks, amounts, options = json.loads(text)
            starts = range(0, len(marks), _MARK_LENGTH)
            return cls(
                frozenset(marks[start : start + _MARK_LENGTH] for start in starts),
                {name: int(amount) for name, amount in amounts.items()},
                options,
            )
        except (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError):
            return cls(frozenset(), {}, "")

    def __str__(self) -> str:
        return json.dumps(["".join(sorted(self.marks)), self.amounts, self.options])

    def included(self, id: str) -> bool:
        """Returns whether the object with this primary key was among the chosen."""
        return _mark(id) in self.marks

    def has_grown_to(self, now: "Shown") -> bool:
        """Returns whether some count is larger now, although the user has changed nothing."""
        return self.options == now.options and any(
            amount > self.amounts.get(name, 0) for name, amount in now.amounts.items()
        )

    def covers(self, now: "Shown", *, allow_growth: bool = False) -> bool:
        """Returns whether the user, who saw this page, has confirmed what would happen now."""
        if self.options != now.options:
            # Doing less is harmless when the workflows have moved on. But if the user has asked
            # for something else, they must see it, unless it makes no difference.
            return (self.marks, self.amounts) == (now.marks, now.amounts)
        return now.marks <= self.marks and (allow_growth or not self.has_grown_to(now))
