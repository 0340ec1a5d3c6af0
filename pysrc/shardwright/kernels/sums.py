"""Weighted sums of a table's rows."""

import operator
from collections.abc import Iterable
from functools import reduce

import numpy as np

from shardwright import _core
from shardwright.kernels.arrays import Floats, blank


class Sums:
    """Each is a list of rows with their weights, and is added up in that order.

    >>> sums, table = Sums([[(0, 1), (1, 0.5)], []]), np.array([[1.0, 2.0], [6.0, 2.0]])
    >>> sums.of(table).tolist(), sums.of(table, largest=True).tolist()
    ([[4.0, 3.0], [0.0, 0.0]], [[3.0, 2.0], [0.0, 0.0]])
    """

    def __init__(self, sums: Iterable[Iterable[tuple[int, float]]]) -> None:
        self._sums = [[term for term in terms if term[1]] for terms in sums]
        self._ends = np.cumsum([len(terms) for terms in self._sums], dtype=np.int32)
        self._rows = np.array([row for terms in self._sums for row, _ in terms], np.int32)
        self._weights = np.array([1.0 * weight for terms in self._sums for _, weight in terms])

    def of(self, values: Floats, *, largest: bool = False) -> Floats:
        """[sum, column]. With `largest`, each is its largest term."""
        if values.dtype == object:
            return self._traced(values, largest=largest)
        return _core.combine_rows(values, self._ends, self._rows, self._weights, largest)

    def _traced(self, values: Floats, *, largest: bool) -> Floats:
        """The core's steps, for a tape to record."""
        combine = np.maximum if largest else operator.add
        totals = blank((len(self._sums), values.shape[1]))
        for column, numbers in enumerate(values.T.tolist()):
            for place, terms in enumerate(self._sums):
                if terms:
                    products = (numbers[row] * weight for row, weight in terms)
                    totals[place, column] = reduce(combine, products)
        return totals
