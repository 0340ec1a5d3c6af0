"""The rows of a job's tables that have been priced, so that no later search prices them again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardwright.kernels.arrays import Counts, Floats

_MIXERS = np.cumprod(np.full(64, 0x1E3779B97F4A7C15))
"""A key's hash is its product with these."""


class KeptRows:
    """Some tables of one length, with a key for each row."""

    def __init__(self) -> None:
        self._tables: list[Any] = []
        """The first has the keys. They have room for more rows."""
        self._hashes, self._places = np.empty(0, np.int64), np.empty(0, np.int64)
        """Ascending, and the row of each."""

    def take(
        self, keys: Sequence[Counts], price: Callable[[Counts], Sequence[Floats]]
    ) -> list[Floats]:
        """`keys` are columns, whose rows differ. `price` makes the rows that are not kept yet.

        >>> kept, numbers = KeptRows(), np.array([3, 5, 7])
        >>> kept.take([numbers[:2]], lambda new: [1.0 * numbers[new]])
        [array([3., 5.])]
        >>> kept.take([numbers], lambda new: [-1.0 * numbers[new]])
        [array([ 3.,  5., -7.])]
        """
        packed = np.array(keys, np.int64).T
        hashes = packed @ _MIXERS[: len(keys)]
        places = self._find(packed, hashes)
        if len(new := np.flatnonzero(places < 0)):
            priced = price(new)
            places[new] = self._append([packed[new], *priced], hashes[new])
            if len(new) == len(places):
                return list(priced)
        return [table.take(places, 0) for table in self._tables[1:]]

    def _find(self, keys: Counts, hashes: Counts) -> Counts:
        """-1 if it is not there. A key that shares its hash with another may be priced again."""
        if not self._tables:
            return np.full(len(keys), -1)
        places = self._places.take(self._hashes.searchsorted(hashes), mode="clip")
        return np.where((self._tables[0].take(places, 0) == keys).all(axis=1), places, -1)

    def _append(self, tables: Sequence[Any], hashes: Counts) -> Counts:
        start, end = len(self._hashes), len(self._hashes) + len(hashes)
        for index, kept in enumerate(self._tables):
            if len(kept) < end:
                self._tables[index] = np.empty((2 * end, *kept.shape[1:]), kept.dtype)
                self._tables[index][:start] = kept[:start]
            self._tables[index][start:end] = tables[index]
        self._tables, places = self._tables or list(tables), np.arange(start, end)
        order = (hashes := np.append(self._hashes, hashes)).argsort(kind="stable")
        self._hashes, self._places = hashes[order], np.append(self._places, places)[order]
        return places


@dataclass(frozen=True)
class PricedRows:
    """Of one job, at any GPU count, batch and length."""

    state: KeptRows = field(default_factory=KeptRows)
    compute: KeptRows = field(default_factory=KeptRows)
    floors: KeptRows = field(default_factory=KeptRows)
    floors_without_experts: KeptRows = field(default_factory=KeptRows)
