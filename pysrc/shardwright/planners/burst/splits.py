"""The ways to split a layer over GPUs."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from shardwright.errors import InputError
from shardwright.kernels.arrays import Counts
from shardwright.planners.burst.job import Limits

MAX_CHOICES = 2048


class Split(NamedTuple):
    """Into how many parts each axis of a layer is cut. Each combination of parts takes a GPU."""

    samples: int = 1
    height: int = 1
    width: int = 1
    outputs: int = 1
    """Filters, channels or a linear layer's output features."""
    inputs: int = 1
    """A linear layer's input features."""

    @property
    def gpus(self) -> int:
        return math.prod(self)

    def __str__(self) -> str:
        """
        >>> str(Split(4, height=2)), str(Split())
        ('samples/4 height/2', 'whole')
        """
        cuts = [f"{axis}/{ways}" for axis, ways in self._asdict().items() if ways > 1]
        return " ".join(cuts) or "whole"


def gpu_counts(gpus: int, every_count: bool) -> Sequence[int]:
    """
    >>> gpu_counts(12, every_count=False)
    [1, 2, 3, 4, 6, 8, 12]
    """
    if every_count:
        return range(1, gpus + 1)
    return sorted({1 << power for power in range(gpus.bit_length())}.union(_divisors(gpus)))


def candidate_splits(settings: Limits, also: Iterable[Split] = ()) -> Counts:
    """[is the layer linear, choice, axis]. Sample splits come first, narrowest first.

    Rows of zeros pad the shorter list. Whether a layer allows a split is decided later.
    """
    return _candidates(
        settings.gpus,
        min(settings.global_batch, settings.gpus) if "sample" in settings.splits else 1,
        settings.splits,
        settings.every_count,
        tuple(also),
    )


@lru_cache(maxsize=32)
def _candidates(
    gpus: int, most_samples: int, kinds: Container[str], every_count: bool, also: tuple[Split, ...]
) -> Counts:
    counts = gpu_counts(gpus, every_count)
    plain = [(count, 1, 1, 1, 1) for count in counts[: MAX_CHOICES + 1] if count <= most_samples]
    lists = []
    for linear in (False, True):
        within = islice(_within_samples(kinds, counts, most_samples, linear), MAX_CHOICES)
        lists.append(list(dict.fromkeys((*plain, *within, *also))))
    if (choices := max(map(len, lists))) > MAX_CHOICES:
        raise InputError(
            f"these settings give a layer more than {MAX_CHOICES:,} ways to split, which is the "
            "limit. Allow fewer kinds of split, or leave out every_count."
        )
    splits = np.array([rows + [(0,) * 5] * (choices - len(rows)) for rows in lists], np.int64)
    splits.flags.writeable = False
    return splits


def _within_samples(
    kinds: Container[str], counts: Sequence[int], most_samples: int, linear: bool
) -> Iterator[Split]:
    """The splits that give a GPU only a part of each of its samples."""
    by_filter = "filter" in kinds
    by_tile = by_filter if linear else "spatial" in kinds
    for count in counts if by_filter or by_tile else ():
        for samples in (ways for ways in _divisors(count)[:-1] if ways <= most_samples):
            for outputs in _divisors(count // samples) if by_filter else (1,):
                tiles = count // samples // outputs
                if tiles > 1 and not by_tile:
                    continue
                if linear:
                    yield Split(samples, outputs=outputs, inputs=tiles)
                else:
                    # The squarest grid has the least halo.
                    width = max(ways for ways in _divisors(tiles) if ways * ways <= tiles)
                    yield Split(samples, tiles // width, width, outputs)


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})
