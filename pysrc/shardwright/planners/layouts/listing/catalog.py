"""Valid layouts, held so that none needs a row of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from shardwright.kernels.arrays import Counts, Flags, Indices, distinct_rows
from shardwright.planners.layouts.columns import NAMED_VALUES, Columns

IDENTITY = ("tp", "pp", "cp", "ep", "global_batch", "micro_batch", "zero_stage", "recompute")
MODES = ("zero_stage", "cp_mode", "shard_group", "recompute_layers", "recompute")


@dataclass(frozen=True, kw_only=True, eq=False)
class Space:
    """Settings (all but the schedule), and the pipelines that each range of them can run on."""

    settings: Columns
    pipelines: Columns
    first_setting: Counts
    end_setting: Counts

    @classmethod
    def of(cls, settings: Columns, pipelines: Columns) -> Self:
        """Both ascend in `shapes`. The pipelines that no setting runs on are left out."""
        first, end = _ranges(shapes(settings), shapes(pipelines))
        if not (used := first < end).all():
            pipelines, first, end = pipelines.take(used), first[used], end[used]
        return cls(settings=settings, pipelines=pipelines, first_setting=first, end_setting=end)

    def take(self, settings: Counts | Indices) -> Self:
        return self.of(self.settings.take(settings), self.pipelines)

    @cached_property
    def identity(self) -> Counts:
        """Settings that share this are variants of one layout."""
        return distinct_rows(*identity_of(self.settings))[1]

    def __len__(self) -> int:
        """Layouts, not counting their variants."""
        is_new = np.zeros(len(self.settings) + 1, np.int64)
        some = np.empty(self.identity.max() + 1, np.int64)
        some[self.identity] = np.arange(len(self.settings))
        is_new[some + 1] = 1
        before = np.cumsum(is_new)
        return int((before[self.end_setting] - before[self.first_setting]).sum())

    def row(self, pipeline: int, setting: int) -> Mapping[str, Any]:
        shape = self.pipelines.row(pipeline)
        chosen = {name: shape[name] for name in ("schedule", "virtual_stages", "gpu_order")}
        return self.settings.row(setting) | chosen


@dataclass(frozen=True, kw_only=True, eq=False)
class Catalog:
    """A `Space` in its factors. A setting is one of `batches` in one of `modes`.

    No rule ties a mode to a batch, so each is checked once for a grid, and not for every pair.
    """

    grids: Columns
    batches: Columns
    """The tag of each is its grid."""
    modes: Columns
    """Only its MODES count."""
    allowed: Flags
    """[grid, mode]"""
    pipelines: Columns

    @cached_property
    def sizes(self) -> Counts:
        """For each batch, its number of settings."""
        return np.asarray(np.count_nonzero(self.allowed, axis=1))[self.batches.tag]

    @cached_property
    def pipeline_counts(self) -> Counts:
        """For each batch."""
        first, end = _ranges(shapes(self.pipelines), shapes(self.batches))
        return end - first

    @cached_property
    def layouts(self) -> int:
        """As `len(self.whole)`."""
        kinds = distinct_rows(*identity_of(self.modes))[1]
        grids, kinds = np.nonzero(self._allows_each(kinds, kinds.max() + 1))
        # Grids that are variants of each other have the same batches. One of them counts for all.
        identities = distinct_rows(*identity_of(self.grids))[1]
        counted = grids[distinct_rows(identities[grids], kinds)[0]]
        per_grid = np.bincount(counted, minlength=len(self.grids))
        return int(per_grid[self.batches.tag] @ self.pipeline_counts)

    @cached_property
    def cp_modes(self) -> Flags:
        """[batch, cp_mode]"""
        allowed = self._allows_each(self.modes.cp_mode, len(NAMED_VALUES["cp_mode"]))
        return allowed.take(self.batches.tag, 0)

    @cached_property
    def whole(self) -> Space:
        return self.part(self.cp_modes)

    def part(self, wanted: Flags) -> Space:
        """`wanted` is [batch, cp_mode]."""
        kept = np.flatnonzero(wanted @ np.ones(wanted.shape[1], np.bool_))  # a quicker `any`
        chosen = self.allowed[self.batches.tag[kept]] & wanted[kept][:, self.modes.cp_mode]
        rows, modes = np.divmod(np.flatnonzero(chosen), len(self.modes))
        return Space.of(in_modes(self.batches.take(kept[rows]), self.modes, modes), self.pipelines)

    def _allows_each(self, kinds: Counts, count: int) -> Flags:
        """[grid, kind], where each mode is of one of `count` kinds."""
        return np.stack([self.allowed[:, kinds == kind].any(axis=1) for kind in range(count)], 1)


def in_modes(c: Columns, modes: Columns, chosen: Counts) -> Columns:
    """Each row in its chosen mode."""
    taken = modes.take(chosen)
    return c.replace(**{name: getattr(taken, name) for name in MODES})


def identity_of(c: Columns) -> list[Counts]:
    return [getattr(c, name) for name in (*IDENTITY, "gpus", "seq_len")]


def shapes(c: Columns) -> Counts:
    """Settings that share this share their pipelines."""
    return c.pp << 40 | c.micro_batches


def _ranges(ascending: Counts, values: Counts) -> tuple[Counts, Counts]:
    return ascending.searchsorted(values, "left"), ascending.searchsorted(values, "right")
