"""One condition on layouts, checked for many at once, and the message for one that breaks it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from shardwright.kernels.arrays import Flags

Row = Mapping[str, Any]


class Tier(IntEnum):
    ARITHMETIC = 0
    """No framework could run the layout."""
    FRAMEWORK = 1
    """This framework's checks refuse it."""
    FEATURE = 2
    """This framework lacks the schedule or mode."""
    LAUNCH = 3
    """It would not start. A search leaves it out and an export refuses it, but it has a price."""
    EXPERIMENTAL = 4
    """A search leaves it out unless it is asked for."""


@dataclass(frozen=True)
class Rule:
    holds: Flags
    text: str
    shown: str
    """The columns whose values the message gives."""
    fix: str | Callable[[Row], str]
    tier: Tier = Tier.ARITHMETIC

    def message(self, row: Row) -> str:
        values = ", ".join(f"{name} is {row[name]}" for name in self.shown.split())
        fix = self.fix if isinstance(self.fix, str) else self.fix(row)
        return f"{self.text}{', but ' if values else ''}{values}. {fix}."
