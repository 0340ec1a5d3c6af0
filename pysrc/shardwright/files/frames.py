"""Tables in memory: a dict of columns, a pandas data frame or an Arrow table.

Whoever has one of the last two has imported its library already, so reading imports neither.
"""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardwright.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

Fields: TypeAlias = Mapping[str, type]
"""The names of a table's columns, each with bool, int, float or str."""


class Frame:
    def __init__(self, table: Any) -> None:
        self._table: Any = {} if table is None else table
        pandas, arrow = sys.modules.get("pandas"), sys.modules.get("pyarrow")
        self._is_pandas = bool(pandas and isinstance(table, pandas.DataFrame))
        self._arrow = (
            arrow if arrow and isinstance(table, arrow.Table | arrow.RecordBatch) else None
        )
        if not (self._arrow or hasattr(self._table, "keys")):
            raise InputError(
                f"the table is a {type(table).__name__}; give a dict of columns, a pandas data "
                "frame or an Arrow table."
            )
        self.names: list[Any] = list(table.column_names if self._arrow else self._table.keys())
        for name in (name for at, name in enumerate(self.names) if name in self.names[:at]):
            raise InputError(f"the table has two columns named {name!r}; rename one.")

    @property
    def is_dict(self) -> bool:
        return not (self._is_pandas or self._arrow)

    @property
    def is_arrow(self) -> bool:
        return self._arrow is not None

    @property
    def rows(self) -> int:
        """0 for a dict, whose columns may differ in length."""
        return 0 if self.is_dict else len(self._table)

    def without(self, names: Collection[Any]) -> "Frame":
        kept = [name for name in self.names if name not in names]
        if len(kept) == len(self.names):
            return self
        if self.is_dict:
            return Frame({name: self._table[name] for name in kept})
        return Frame(self._table.select(kept) if self._arrow else self._table[kept])

    def column(self, name: Any) -> Any:
        """An array or a list, where None or NaN is an empty cell. In a dict, whatever is there."""
        column = self._table[name]
        if self._arrow:
            is_number = self._arrow.types.is_integer(column.type) or self._arrow.types.is_floating(
                column.type
            )
            return np.asarray(column) if is_number else column.to_pylist()
        return plain_column(column)

    def lengths(self) -> dict[Any, int]:
        """Of those that are not one value for all rows."""
        return {n: len(self._table[n]) for n in self.names if is_column(self._table[n])}

    def with_columns(self, added: Mapping[str, NDArray[Any]], rows: int) -> Any:
        """A new table of the same kind. A column that has an added one's name gets `given_`."""
        names = {name: self._free(name, added) for name in self.names}
        if self._is_pandas:
            return self._table.rename(columns=names).assign(**added)
        if self._arrow:
            table = self._table.rename_columns(list(names.values()))
            for name, column in added.items():
                kind = self._arrow.string() if column.dtype == object else None
                table = table.append_column(name, self._arrow.array(column, kind))
            return table
        return {new: _as_array(self._table[n], rows) for n, new in names.items()} | dict(added)

    def figures_alone(self, figures: Mapping[str, NDArray[Any]]) -> Any:
        """A dict, or for a data frame one with its index that also reads as that dict."""
        if not self._is_pandas:
            return dict(figures)
        from shardwright.files.dict_frame import DictFrame

        return DictFrame(figures, index=self._table.index if self.rows else None)

    def _free(self, name: Any, added: Mapping[str, Any]) -> Any:
        free = name
        while free in added or (free != name and free in self.names):
            free = f"given_{free}"
        return free


def arrow_schema(fields: Fields) -> "pa.Schema":
    import pyarrow as pa

    types = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
    return pa.schema({name: types[kind] for name, kind in fields.items()})


def is_column(value: Any) -> bool:
    if hasattr(value, "__array__"):
        return bool(getattr(value, "ndim", 1))
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def is_missing(cell: Any) -> bool:
    """None, NaN or the NA of pandas."""
    if cell is None or cell is getattr(sys.modules.get("pandas"), "NA", None):
        return True
    return isinstance(cell, float | np.floating) and bool(cell != cell)


def plain_column(column: Any) -> Any:
    """A column of pandas or Arrow as an array or a list. Anything else stays as it is."""
    if hasattr(column, "to_pylist"):
        return column.to_pylist()
    if not hasattr(column, "isna") or column.ndim > 1:
        return column
    if isinstance(column.dtype, np.dtype) and column.dtype != object:
        return column.to_numpy()
    cells = zip(column.tolist(), column.isna().tolist(), strict=True)
    return [None if is_empty else cell for cell, is_empty in cells]


def _as_array(column: Any, rows: int) -> NDArray[Any]:
    if isinstance(column, np.ndarray) and column.ndim:
        return column
    entries = list(plain_column(column)) if is_column(column) else [column] * rows
    kinds = set(map(type, entries))
    if kinds <= {int, float} or (len(kinds) == 1 and isinstance(entries[0], bool | np.number)):
        return np.array(entries)
    return np.fromiter(entries, object, rows)
