"""The columns and single values that `simulate_many` is given, sorted by what they set."""

from collections.abc import Container, Mapping
from difflib import get_close_matches
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardwright.errors import InputError, suggestion
from shardwright.files.catalogue import plain_name
from shardwright.files.frames import Frame, is_column, is_missing, plain_column
from shardwright.hardware.spec import UNITS
from shardwright.job.edits import DIMENSIONS, FIGURES, SHAPE_FLAGS
from shardwright.job.settings import ALIASES, Options
from shardwright.kernels.arrays import Counts, Flags, distinct_rows
from shardwright.models.transformer import Transformer
from shardwright.planners.layouts.listing.given import COLUMNS
from shardwright.planners.layouts.results import RESULTS

OF_LAYOUT = (*COLUMNS, "dp")
"""Rows that differ only in these share a job."""
NAMES = (
    *("model", "gpu", *OF_LAYOUT, "layers_per_stage"),
    *(*Options.__annotations__, *ALIASES, *DIMENSIONS, *SHAPE_FLAGS, *FIGURES),
)
_TAKE_LISTS = (
    *("layers_per_stage", "recompute_modules", "cuda_graphs", "lora_targets", "frozen", "offload"),
)
"""As a keyword, a list is one value of these."""
_SPELT = {plain_name(name): name for name in NAMES}
_OF_ONE_CALL = {
    "grad_accum": "Give global_batch and micro_batch.",
    "gpu_order": "Call simulate for a mixed cluster.",
    "input_shape": "Give it to load_graph, and pass that graph.",
}


class Column(NamedTuple):
    values: NDArray[Any]
    """The distinct ones: numbers, where NaN is an empty cell, or objects, where None is."""
    which: Counts
    """For each row."""

    @classmethod
    def of(cls, name: str, column: Any) -> Self:
        if not isinstance(column, np.ndarray):
            column = _as_array(name, list(column))
        elif column.dtype.kind not in "iuf" or (column.ndim > 1 and name in _TAKE_LISTS):
            column = _as_array(name, column.tolist())
        is_nested = column.ndim > 1 or (column.dtype == object and any(map(is_column, column)))
        if is_nested and name not in _TAKE_LISTS:
            raise InputError(f"{name} has {max(column.ndim, 2)} axes; give one value or a column.")
        if column.dtype.kind in "iuf":
            return cls(*np.unique(column, return_inverse=True))
        places: dict[Any, tuple[int, Any]] = {}
        cells = column.tolist()
        cells = map(_cell, cells) if is_nested else cells
        which = [places.setdefault(_key(cell), (len(places), cell))[0] for cell in cells]
        values = np.fromiter((cell for _, cell in places.values()), object, len(places))
        return cls(values, np.array(which, np.int64))

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype != object

    @property
    def is_empty(self) -> Flags:
        """For each of `values`."""
        if not self.is_numeric:
            return np.array([value is None for value in self.values])
        is_nan: Flags = np.isnan(self.values)
        return is_nan

    def at(self, row: int) -> Any:
        """As a user would type it: a column with an empty cell holds whole numbers as floats."""
        value = self.values.item(self.which[row])
        if isinstance(value, float):
            return None if value != value else int(value) if value.is_integer() else value
        return value


def _as_array(name: str, cells: list[Any]) -> NDArray[Any]:
    kinds = set(map(type, cells))
    if not (kinds <= {int, float} or (kinds <= {str, bool} and "" not in cells)):
        cells = [_plain_cell(name, cell) for cell in cells]
        kinds = set(map(type, cells))
    if bool not in kinds and all(issubclass(kind, Real | None) for kind in kinds):
        numbers = np.array([np.nan if cell is None else cell for cell in cells])
        if numbers.dtype.kind in "iuf":
            return numbers
    return np.fromiter(cells, object, len(cells))


def _plain_cell(name: str, cell: Any) -> Any:
    """Arrow reads a blank in a CSV file as an empty string. In a list, that says none."""
    if isinstance(cell, np.generic | np.ndarray) and not cell.ndim:
        cell = cell.item()
    is_blank = isinstance(cell, str) and not cell and name not in _TAKE_LISTS
    return None if is_blank or is_missing(cell) else cell


def _cell(value: Any) -> Any:
    if isinstance(value, list | np.ndarray):
        return tuple(np.asarray(value, object).ravel().tolist())
    return value


def _key(cell: Any) -> Any:
    return (type(cell), cell) if isinstance(cell, str | Real | tuple | None) else id(cell)


class GivenRows:
    def __init__(self, frame: Frame, keywords: Mapping[str, Any]) -> None:
        given = {name: plain_column(v) for name, v in keywords.items() if v is not None}
        spelt = {plain_name(str(header)) for header in frame.names}
        for name in (name for name in _OF_ONE_CALL if name in given or plain_name(name) in spelt):
            raise InputError(f"simulate_many does not take {name}. {_OF_ONE_CALL[name]}")
        for name in (name for name in keywords if name not in NAMES):
            raise InputError(f"unknown column or option {name!r}. {suggestion(name, NAMES)}")
        headers = _headers(frame.names)
        read = {name: header for name, header in headers.items() if name not in given}
        doubts = [_doubt(header, headers) for header in frame.names if header not in read.values()]
        # A dict's result is joined to it, so it repeats no setting.
        self.carried = frame.without(headers.values()) if frame.is_dict else frame
        varying = {n: v for n, v in given.items() if is_column(v) and n not in _TAKE_LISTS}
        in_table = frame.lengths()
        given |= {name: frame.column(header) for name, header in read.items()}
        varying |= {name: given[name] for name, header in read.items() if header in in_table}
        self.count = _one_length(self.carried, varying)
        self.shared = {n: v for n, v in given.items() if n not in varying and v is not None}
        self.columns = {name: Column.of(name, column) for name, column in varying.items()}
        self.are_layouts_alone = not frame.is_arrow and {*frame.names, *varying} <= set(COLUMNS)
        """Of one job, with nothing to carry along."""
        self.note = " ".join(filter(None, (*doubts, *map(self._unit_slip, UNITS))))
        """For every row."""

    def _unit_slip(self, name: str) -> str:
        values = self.columns[name].values.tolist() if name in self.columns else []
        numbers = (v for v in (self.shared.get(name), *values) if isinstance(v, int | float))
        return next(filter(None, (UNITS[name].slip(name, number) for number in numbers)), "")

    def __contains__(self, name: object) -> bool:
        return name in self.shared or name in self.columns

    def at(self, row: int) -> dict[str, Any]:
        """All that it gives. An empty cell leaves the default, as None does in `simulate`."""
        own = ((name, column.at(row)) for name, column in self.columns.items())
        return self.shared | {name: value for name, value in own if value is not None}

    def kinds(self, rows: Counts, by_value: Container[str]) -> Counts:
        """For each row, a number that it shares with those that have the same values in these
        columns, and empty cells in the same others."""
        keys: list[Any] = [np.zeros(len(rows), np.int64)]
        for name, column in self.columns.items():
            if name in by_value:
                keys.append(column.which[rows])
            elif (is_empty := column.is_empty).any():
                keys.append(is_empty[column.which[rows]])
        return distinct_rows(*keys)[1]


def _headers(names: list[Any]) -> dict[str, str]:
    """For each setting that a table has, its column: in any letter case, or as a result keeps it.

    >>> _headers(["Run", "TP", "Seq Len", "given_dp"])
    {'tp': 'TP', 'seq_len': 'Seq Len', 'dp': 'given_dp'}
    """
    headers = {name: name for name in names if name in NAMES}
    for header in (name for name in names if isinstance(name, str) and name not in NAMES):
        renamed = header.removeprefix("given_")
        name = _SPELT.get(plain_name(renamed if renamed in RESULTS else header))
        if name and name not in names and headers.setdefault(name, header) != header:
            raise InputError(f"the columns {headers[name]} and {header} both set {name}; keep one.")
    return headers


def _one_length(table: Frame, columns: Mapping[str, Any]) -> int:
    """Only a data frame or an Arrow table may have no rows."""
    own = {name: len(column) for name, column in columns.items()}
    carried = table.lengths() or ({"rows": table.rows} if table.rows else {})
    lengths = {*own.values(), *carried.values()}
    if len(lengths) > 1 or (0 in lengths and table.is_dict):
        own |= {f"{name} in the table": n for name, n in carried.items() if own.get(name) != n}
        raise InputError(f"columns must have one length, above 0, but they have {own}.")
    return max(lengths, default=1)


def _doubt(name: Any, headers: Mapping[str, str]) -> str:
    """For a column that sets nothing, but looks as if it should change the price."""
    for setting in (setting for setting, header in headers.items() if header == name):
        return f"The column {name} is not used, as {setting} is given as a keyword."
    if not isinstance(name, str) or name in RESULTS or name.startswith("given_"):
        return ""
    if name in Transformer.model_fields and name not in ("name", "notes", "labels"):
        return f"The column {name} is not used; change that in the model."
    plain = plain_name(name)
    if plain not in _SPELT:
        plain = plain.removeprefix("num").removesuffix("size").removesuffix("degree")
    near = get_close_matches(plain, _SPELT, n=1, cutoff=0.8)
    return f"The column {name} is not used. Did you mean {_SPELT[near[0]]!r}?" if near else ""
