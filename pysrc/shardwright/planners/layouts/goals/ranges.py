"""Which GPU counts and sequence lengths a list or a range holds."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from shardwright.errors import InputError
from shardwright.files.checked import split_list
from shardwright.planners.layouts.listing.space import Axes

MAX_POINTS = 10_000

Sizes: TypeAlias = int | str | Iterable[int | range]


class Ladder(NamedTuple):
    """Multiples of `unit`, thinned to so many for each doubling."""

    unit: int
    for_each_doubling: int
    words: str
    counts_up_to_unit: bool = False
    """If not, it doubles up to `unit`."""

    def rungs(self, span: range) -> Iterator[int]:
        """With both ends.

        >>> list(POWERS_OF_TWO.rungs(range(3000, 20_001))), list(machines(4).rungs(range(2, 14)))
        ([3000, 4096, 8192, 16384, 20000], [2, 3, 4, 8, 12, 13])
        """
        yield span[0]
        value = 1
        while value < span[-1]:
            if value > span[0]:
                yield value
            if value < self.unit:
                value += 1 if self.counts_up_to_unit else value
            else:
                spare = value // self.unit // self.for_each_doubling
                value += self.unit << max(spare.bit_length() - 1, 0)
        yield span[-1]


POWERS_OF_TWO = Ladder(1, 1, "powers of two")
FINE_LENGTHS = Ladder(1024, 16, "multiples of 1,024, at most 16 for each doubling")


def machines(gpus_per_node: int) -> Ladder:
    words = f"any number up to {gpus_per_node}, then whole machines, at most 64 for each doubling"
    return Ladder(gpus_per_node, 64, words, counts_up_to_unit=True)


class Listed(NamedTuple):
    name: str
    entries: tuple[int | range, ...]

    def values(self, ladder: Ladder) -> tuple[int, ...]:
        values: set[int] = set()
        for entry in self.entries:
            values.update(ladder.rungs(entry) if isinstance(entry, range) else [entry])
            check_points(len(values))
        return tuple(sorted(values))

    def explained(self, ladder: Ladder, whose: str = "") -> list[str]:
        """A line on what its ranges hold, if it has any."""
        if not any(isinstance(entry, range) for entry in self.entries):
            return []
        values = [f"{value}" for value in self.values(ladder)]
        shown = values if len(values) <= 10 else [*values[:4], "...", *values[-2:]]
        return [f"{self.name}{whose}: {', '.join(shown)} ({ladder.words})."]


def read_sizes(name: str, given: Any) -> Listed:
    """`name` is gpus or seq_len. A `range` with a step is a list.

    >>> read_sizes("gpus", "2, 8-64").entries, read_sizes("gpus", range(8, 25, 8)).entries
    ((2, range(8, 65)), (8, 16, 24))
    """
    if isinstance(given, str):
        given = [_number_or_range(name, word) for word in split_list(name, given)]
    elif not isinstance(given, Iterable) or (isinstance(given, range) and given.step == 1):
        given = [given]
    check_points(len(entries := list(islice(given, MAX_POINTS + 1))))
    if not entries or not all(entry for entry in entries if isinstance(entry, range)):
        raise InputError(f"{name} holds no value; give a number, a list or a range such as 8-64.")
    return Listed(name, tuple(_checked(name, entry) for entry in entries))


def check_points(count: int) -> None:
    if count > MAX_POINTS:
        raise InputError(
            f"method, gpu, gpus and seq_len make {count:,} or more choices; the limit is "
            f"{MAX_POINTS:,}. Narrow a range, or list the values that you want."
        )


def _number_or_range(name: str, word: str) -> Any:
    if not (span := re.fullmatch(r"(\d{1,18})(?:-|\.\.|:)(\d{1,18})", word)):
        return int(word) if re.fullmatch(r"-?\d{1,18}", word) else word
    low, high = map(int, span.groups())
    if low > high:
        raise InputError(f"{name} has the range {word}; write it from low to high.")
    return range(low, high + 1)


def _checked(name: str, entry: Any) -> Any:
    if isinstance(entry, range) and entry.step == 1:
        return range(_checked(name, entry[0]), _checked(name, entry[-1]) + 1)
    return getattr(Axes(**{"gpus": 1, "seq_len": 1, "global_batch": 1, name: entry}), name)
