"""Many layouts as columns of whole numbers, so that none needs a Python object."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, Self, get_args

import numpy as np

from shardwright.errors import InputError
from shardwright.job.framework import RECOMPUTE, ContextMode
from shardwright.job.layout import Layout
from shardwright.kernels.arrays import Counts, distinct_rows
from shardwright.kernels.pipeline import SCHEDULES

MAX_ROWS = 2_000_000

NAMED_VALUES: dict[str, tuple[str, ...]] = {
    "schedule": SCHEDULES,
    "recompute": RECOMPUTE,
    "cp_mode": get_args(ContextMode),
}
"""These columns hold an index into their names."""

NO_RECOMPUTE, FULL_RECOMPUTE = RECOMPUTE.index("none"), RECOMPUTE.index("full")

AUTO = -1
"""In `expert_tp`, `sequence_parallel`, `shard_group` and `virtual_stages`: chosen for the user."""
FEWEST = -2
"""In `recompute_layers`: the core finds the fewest that fit, or recomputes all."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Columns:
    gpus: Counts
    global_batch: Counts
    seq_len: Counts
    tp: Counts
    pp: Counts
    cp: Counts
    ep: Counts
    expert_tp: Counts
    micro_batch: Counts
    schedule: Counts
    virtual_stages: Counts
    zero_stage: Counts
    shard_group: Counts
    recompute: Counts
    recompute_layers: Counts
    """Above 0, `recompute` is full. AUTO leaves every block as `recompute` says."""
    sequence_parallel: Counts
    cp_mode: Counts
    gpu_order: Counts
    """Only read on a mixed cluster."""
    tag: Counts
    """Says where a row came from, as rows are multiplied and dropped."""

    @classmethod
    def of(cls, **given: Any) -> Self:
        """Numbers and arrays broadcast. A column that is left out holds 1, but for the layers."""
        given.setdefault("recompute_layers", AUTO)
        arrays = {name: np.asarray(given.get(name, 1), np.int64) for name in _NAMES}
        (count,) = np.broadcast(*arrays.values()).shape or (1,)
        return cls._made(
            {n: filled(a.item(), count) if a.size == 1 else a for n, a in arrays.items()}
        )

    @classmethod
    def of_layout(cls, layout: Layout, **size: int) -> Self:
        values = {name: AUTO if value is None else value for name, value in layout}
        values |= {name: names.index(getattr(layout, name)) for name, names in NAMED_VALUES.items()}
        gpus = layout.dp * layout.tp * layout.pp * layout.cp
        return cls.of(**values | size | {"gpus": gpus, "gpu_order": 0})

    def __len__(self) -> int:
        return len(self.gpus)

    @cached_property
    def dp(self) -> Counts:
        return np.maximum(self.gpus // self.tp // self.pp // self.cp, 1)

    @cached_property
    def data_group(self) -> Counts:
        """Ranks that hold the same weights."""
        return self.dp * self.cp

    @cached_property
    def expert_data_group(self) -> Counts:
        """Ranks that hold the same experts."""
        return np.maximum(self.gpus // self.pp // self.ep // self.expert_tp, 1)

    @cached_property
    def micro_batches(self) -> Counts:
        return self.global_batch // self.dp // self.micro_batch

    def take(self, rows: Any) -> Self:
        if isinstance(rows, np.ndarray) and rows.dtype == np.bool_:
            rows = np.flatnonzero(rows)  # once, not for each column
        if isinstance(rows, slice):
            return self._made({name: column[rows] for name, column in vars(self).items()})
        count = len(rows)
        return self._made({name: _taken(c, rows, count) for name, c in vars(self).items()})

    def replace(self, **columns: Counts) -> Self:
        if _SIZES.isdisjoint(columns):  # what was worked out from them still holds
            return self._made(vars(self) | columns)
        return self._made({name: getattr(self, name) for name in _NAMES} | columns)

    @classmethod
    def _made(cls, columns: dict[str, Counts]) -> Self:
        """A frozen class's own constructor takes longer than most work on a few rows."""
        made = object.__new__(cls)
        vars(made).update(columns)
        return made

    def with_implied_recompute(self) -> Self:
        return self.replace(recompute=implied_recompute(self.recompute, self.recompute_layers))

    def numbered(self) -> Self:
        return self.replace(tag=np.arange(len(self)))

    def with_each(self, name: str, values: Sequence[int]) -> Self:
        """Each row once for each of the `values` of one column."""
        return self._spread(name, [values], np.zeros(len(self), np.int64))

    def with_each_of(self, name: str, key: Counts, values: Callable[[int], Sequence[int]]) -> Self:
        """The same, where the values depend on the row's `key`."""
        first, which = distinct_rows(key)
        return self._spread(name, [values(value) for value in key[first].tolist()], which)

    def _spread(self, name: str, choices: Sequence[Sequence[int]], which: Counts) -> Self:
        flat = np.fromiter(itertools.chain.from_iterable(choices), np.int64)
        sizes = [len(choice) for choice in choices]
        if set(sizes) == {1}:
            column = filled(flat.item(), len(which)) if len(flat) == 1 else flat[which]
            return self.replace(**{name: column})
        rows, chosen = _pairs(np.array(sizes), which)
        return self.take(rows).replace(**{name: flat[chosen]})

    def row(self, index: int) -> dict[str, Any]:
        """One layout's values, with names in place of their indices."""
        names = (*_NAMES, "dp", "micro_batches")
        row: dict[str, Any] = {name: getattr(self, name).item(index) for name in names}
        row["data_group"] = row["dp"] * row["cp"]
        return row | {name: values[row[name]] for name, values in NAMED_VALUES.items()}


_NAMES = tuple(field.name for field in fields(Columns))
_SIZES = frozenset(("gpus", "global_batch", "tp", "pp", "cp", "ep", "expert_tp", "micro_batch"))
"""Every column that a cached property reads."""


def implied_recompute(recompute: Any, layers: Any) -> Any:
    """A number of layers turns none into full, and 0 turns full into none."""
    follows = (layers >= 0) & ((recompute == NO_RECOMPUTE) | (recompute == FULL_RECOMPUTE))
    return np.where(follows, np.where(layers > 0, FULL_RECOMPUTE, NO_RECOMPUTE), recompute)


def _taken(column: Counts, rows: Counts, count: int) -> Counts:
    """A column that still holds one value for all rows stays one number in memory."""
    if column.strides[0]:
        return column.take(rows)
    return column[:count] if count <= len(column) else filled(column.item(0), count)


def filled(value: int, count: int) -> Counts:
    """This takes a tenth of the time of `np.broadcast_to`."""
    return _endless(value)[:count]


@lru_cache(maxsize=1024)
def _endless(value: int) -> Counts:
    return np.ndarray(1 << 40, np.int64, np.int64(value).tobytes(), strides=(0,))


def _pairs(sizes: Counts, which: Counts) -> tuple[Counts, Counts]:
    """Each row with each entry of its run, where runs of these sizes lie end to end."""
    repeats = sizes[which]
    ends = repeats.cumsum()
    check_count(total := repeats.sum())
    offsets = sizes.cumsum()[which] - ends
    return np.arange(len(which)).repeat(repeats), offsets.repeat(repeats) + np.arange(total)


def check_count(settings: int) -> None:
    if settings > MAX_ROWS:
        raise InputError(
            f"this search has over {settings:,} settings; the limit is {MAX_ROWS:,}. "
            "Pin or limit an axis, such as cp or micro_batch, or narrow the batch range."
        )


@lru_cache(maxsize=4096)
def divisors(number: int) -> tuple[int, ...]:
    """
    >>> divisors(12)
    (1, 2, 3, 4, 6, 12)
    """
    tried = np.arange(1.0, math.isqrt(number) + 1)
    small = (np.flatnonzero(np.floor(number / tried) * tried == number) + 1).tolist()
    return tuple(sorted({*small, *(number // d for d in small)}))
