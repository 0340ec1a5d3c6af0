"""A study's points as columns, so that none needs a Python object."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwright.errors import InputError, suggestion
from shardwright.files.frames import arrow_schema, is_missing
from shardwright.kernels.arrays import Counts, distinct_rows
from shardwright.sweeps.inputs import Input
from shardwright.sweeps.labels import value_names
from shardwright.sweeps.study import Study

if TYPE_CHECKING:
    import pyarrow as pa

_OF_THE_STUDY = ("label", "batch_per_gpu")
"""No planner is given these."""


@dataclass(frozen=True, eq=False)
class _Column:
    """Point `i` has `values[pattern[i // stride % len(pattern)]]`. None is a value left out."""

    values: list[Any]
    pattern: Counts
    stride: int


class Points:
    """The listed points vary slowest, and the grid's last axis fastest."""

    def __init__(
        self, study: Study, accepted: Mapping[str, Input], gpus_in: Callable[[Any], int | None]
    ) -> None:
        self._accepted = accepted
        columns: dict[str, _Column] = {}
        stride = 1
        for name in reversed(study.grid):
            columns[name] = self._column(name, study.values_along(name), stride)
            stride *= len(columns[name].pattern)
        for name, values, which in _listed(study):
            if name in study.grid:
                raise InputError(f"{name} is in the grid, and also given elsewhere; keep one.")
            column = self._column(name, values, stride)
            columns[name] = _Column(column.values, column.pattern[which], stride)
        self._size, self._columns = stride * study.listed, columns
        self.varied = [name for name in accepted if len(self.values(name)) > 1]
        """As the study gives them: a batch that only follows the GPU count is not among them."""
        if counts := {gpu: n for gpu in self.values("gpu") if (n := gpus_in(gpu))}:
            columns["gpus"] = self._following(("gpu", "gpus"), partial(_gpus, counts))
        if "batch_per_gpu" in columns:
            names = ("batch_per_gpu", "gpus", "global_batch")
            columns["global_batch"] = self._following(names, _global_batch)
        self._columns = {name: columns[name] for name in accepted if name in columns}

    def __len__(self) -> int:
        return self._size

    @property
    def names(self) -> list[str]:
        """Of the inputs that a row rests on."""
        return [name for name in self._columns if name not in _OF_THE_STUDY]

    def values(self, name: str) -> list[Any]:
        return self._columns[name].values if name in self._columns else [None]

    def codes(self, name: str, rows: Counts) -> Counts:
        """Each row's place in `values(name)`."""
        column = self._columns[name]
        return column.pattern[rows // column.stride % len(column.pattern)]

    def at(self, row: int, names: Iterable[str]) -> dict[str, Any]:
        """The values that one point gives, of these inputs."""
        columns = ((name, self._columns[name]) for name in names if name in self._columns)
        given = {name: c.values[c.pattern[row // c.stride % len(c.pattern)]] for name, c in columns}
        return {name: value for name, value in given.items() if value is not None}

    def groups(
        self, rows: Counts, same: Iterable[str], same_presence: Iterable[str] = ()
    ) -> tuple[Counts, Counts]:
        """One point of each group of rows that agree on some inputs, and each row's group."""
        keys = [self.codes(name, rows) for name in same if len(self.values(name)) > 1]
        for name in same_presence:
            if len(values := self.values(name)) > 1 and None in values:
                keys.append((self.codes(name, rows) == values.index(None)).astype(np.int64))
        first, which = distinct_rows(np.zeros(len(rows), np.int64), *keys)
        return rows[first], which

    def arrays(self) -> dict[str, "pa.Array"]:
        """For each input, its `values` as they are shown in the results."""
        import pyarrow as pa

        arrays = {}
        for name, column in self._columns.items():
            kinds = {type(value) for value in column.values if value is not None}
            scalar = float if kinds == {int, float} else self._accepted[name].scalar
            if kinds <= {scalar, int if scalar is float else scalar}:
                arrays[name] = pa.array(column.values, arrow_schema({name: scalar})[0].type)
            else:
                arrays[name] = pa.array(value_names(column.values), pa.string())
        return arrays

    def _following(self, names: Sequence[str], rule: Callable[..., Any]) -> _Column:
        """An input that follows from these."""
        first, which = self.groups(np.arange(len(self)), names)
        known: dict[float | None, int] = {}
        values = (rule(**self.at(row, names)) for row in first.tolist())
        pattern = np.array([known.setdefault(value, len(known)) for value in values])
        return _Column(list(known), pattern[which], 1)

    def _column(self, name: str, given: Iterable[Any], stride: int) -> _Column:
        if name not in self._accepted:
            raise InputError(f"unknown input {name!r}. {suggestion(str(name), self._accepted)}")
        accepted = self._accepted[name]
        known: dict[Any, tuple[int, Any]] = {}
        pattern = []
        for entry in given:
            is_numbered = name == "label" and isinstance(entry, Real)
            value = f"{entry:.15g}" if is_numbered else accepted.checked(name, entry)
            plain = isinstance(value, int | float | str | tuple | None)
            pattern.append(known.setdefault(value if plain else id(value), (len(known), value))[0])
        return _Column([value for _, value in known.values()], np.array(pattern), stride)


def _listed(study: Study) -> Iterator[tuple[str, Sequence[Any], Any]]:
    """Each input outside the grid, with some values and the index of each listed point's."""
    frame, shared = study.frame, study.inputs
    own = dict.fromkeys(frame.names if frame else _names_in(study.points))
    for name in shared | own:
        default = shared.get(name)
        if name not in own:
            yield name, [default], [0]
        elif frame is None:
            yield name, [point.get(name, default) for point in study.points], slice(None)
        else:
            cells = frame.column(name)
            which: slice | Counts = slice(None)
            if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "biuf":
                cells, which = np.unique(cells, return_inverse=True)
            yield name, [default if is_missing(cell) else cell for cell in cells], which


def _names_in(points: Sequence[Any]) -> Iterator[str]:
    for index, point in enumerate(points):
        if not isinstance(point, Mapping):
            raise InputError(f"points[{index}] is {point!r}; it must be a table of inputs.")
        yield from point


def _gpus(counts: Mapping[str, int], gpu: Any = None, gpus: int | None = None) -> int | None:
    count = counts.get(gpu, gpus) if isinstance(gpu, str) else gpus
    if gpus not in (None, count):
        raise InputError(f"gpu is {gpu}, which has {count:,} GPUs, but gpus is {gpus:,}; keep one.")
    return count


def _global_batch(
    batch_per_gpu: float | None = None, gpus: int | None = None, global_batch: Any = None
) -> Any:
    """One that is no whole number stays so, and the planner refuses that point alone."""
    if batch_per_gpu is None:
        return global_batch
    if global_batch is not None:
        raise InputError("batch_per_gpu and global_batch each give a point's batch; keep one.")
    batch = float(f"{batch_per_gpu * (gpus or 1):.12g}")
    return int(batch) if batch.is_integer() and abs(batch) < 2**53 else batch
