"""A pandas data frame for programs that were written for a dict of NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd


class ArraySeries(pd.Series):  # type: ignore[misc]
    """Brackets take positions, and what a series lacks is its array's. `loc` takes labels."""

    @property
    def _constructor(self) -> type:
        return ArraySeries

    def __getitem__(self, key: Any) -> Any:
        kind = np.asarray(key).dtype.kind if not isinstance(key, tuple) else "i"
        return self.to_numpy()[key] if kind in "iu" else super().__getitem__(key)

    def __contains__(self, value: object) -> bool:
        return value in self.to_numpy()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            return getattr(self.to_numpy(), name)
        return super().__getattr__(name)


class _Values(np.ndarray[Any, Any]):
    """A frame's `values`. Called, as a dict's are, it gives the columns."""

    columns: list[ArraySeries]

    def __call__(self) -> list[ArraySeries]:
        return self.columns


class DictFrame(pd.DataFrame):  # type: ignore[misc]
    """Frames that are made from it are plain ones.

    >>> rows = DictFrame({"x": [5, 6]}, index=[9, 0])
    >>> int(rows["x"][0]), int(rows.loc[0, "x"]), len(rows.values())
    (5, 6, 1)
    """

    _constructor_sliced = ArraySeries

    @property
    def values(self) -> _Values:
        values: _Values = self.to_numpy().view(_Values)
        values.columns = [column for _, column in self.items()]
        return values

    def __or__(self, other: Any) -> Any:
        return {**self, **other} if isinstance(other, Mapping) else super().__or__(other)

    def __ror__(self, other: Any) -> Any:
        return {**other, **self} if isinstance(other, Mapping) else super().__ror__(other)
