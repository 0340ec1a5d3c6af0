"""Rules settings out before they are listed or priced, by the time that their kernels take.

No step is shorter than a rank's even share of all the passes or, unless backward is split, than one
micro-batch's trip through the model. That floor depends on few axes, and on no memory or state.
Experts add two axes, so they are priced only where the rest of the model leaves time for them.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from shardwright.costs.account import Account
from shardwright.job.job import Job
from shardwright.kernels.arrays import Floats, distinct_rows
from shardwright.kernels.pipeline import SCHEDULES
from shardwright.models.model import Model
from shardwright.planners.layouts.columns import Columns, filled
from shardwright.planners.layouts.listing.catalog import Catalog, Space
from shardwright.planners.layouts.pricing.priced_rows import PricedRows
from shardwright.planners.layouts.pricing.tables import is_tuned, unit_layout, work_key

_MANY_SETTINGS = 8000
"""With fewer, it costs less to price them all."""

_FIRST_SETTINGS, _FIRST_SHARE, _GROWTH = 3000, 0.06, 2.5
"""How a search with no cutoff widens."""
_PRICED_FOR_EACH = 8
"""About so many batches need their experts priced for each one that is let through."""
_ROUNDING = 1 - 2e-5
"""Twice the core's margin."""
_ROWS_AT_ONCE = 1 << 15


class Screen:
    """A pace is a step's time for each sample. It is one number, or one for each batch."""

    def __init__(self, job: Job, catalog: Catalog, priced: PricedRows) -> None:
        self.catalog, self._job, self._priced, b = catalog, job, priced, catalog.batches
        has_whole_backwards = catalog.pipelines.schedule.max() <= SCHEDULES.index("looped_bfs")
        trips = np.maximum(b.micro_batches / b.pp, has_whole_backwards) / b.global_batch
        trips[catalog.pipeline_counts == 0] = np.inf
        self._trips = trips[:, None]
        self._floors = self._least_paces(slice(None), with_experts=False)
        """[batch, cp_mode]"""
        self._pending = np.arange(len(b) if job.chain.cuts("experts") else 0)
        """The batches whose floors lack the experts."""
        self._least = reduce(np.minimum, self._floors.T)

    @staticmethod
    def may_suit(job: Job) -> bool:
        """Not where sharding changes the kernels, as with adapters."""
        return isinstance(job.chain, Model) and not is_tuned(job)

    @classmethod
    def suits(cls, job: Job, catalog: Catalog) -> bool:
        """Not for automatic schedules, which each wider search would build again."""
        builds = (catalog.pipelines.schedule == SCHEDULES.index("auto")).any()
        return bool(cls.may_suit(job) and catalog.sizes.sum() > _MANY_SETTINGS and not builds)

    def space(self, pace_s: float | Floats) -> Space:
        """The settings that could meet the pace, and at least one."""
        self._add_experts(pace_s)
        wanted = (self._floors <= np.reshape(pace_s, (-1, 1))) & self.catalog.cp_modes
        if not wanted.any():
            wanted.flat[self._floors.argmin()] = True
        return self.catalog.part(wanted)

    def steps(self, most_s: float = np.inf) -> Iterator[float]:
        """Paces that let more and more settings through. Beyond `most_s`, any will do."""
        share = max(_FIRST_SHARE, _FIRST_SETTINGS / self.catalog.sizes.sum())
        while share < 0.5:
            floors = self._floors
            if len(self._pending):
                self._add_experts(min(_quantile(self._least, _PRICED_FOR_EACH * share), most_s))
                floors = self._floors.copy()
                floors[self._pending] = np.inf
            yield _quantile(floors[self.catalog.cp_modes], share)
            share *= _GROWTH
        yield np.inf

    def _add_experts(self, pace_s: float | Floats) -> None:
        if (is_due := (self._least <= pace_s)[self._pending]).any():
            due = self._pending[is_due]
            self._floors[due] = self._least_paces(due, with_experts=True)
            self._pending = self._pending[~is_due]

    def _least_paces(self, batches: Any, *, with_experts: bool) -> Floats:
        job, b = self._job, self.catalog.batches.take(batches)
        kept = self._priced.floors if with_experts else self._priced.floors_without_experts
        if not with_experts:
            b = b.replace(ep=filled(1, len(b)), expert_tp=filled(1, len(b)))
        allowed = self.catalog.cp_modes[batches]
        first, which = distinct_rows(*work_key(job, b))
        wanted = np.column_stack([np.bincount(which, column) > 0 for column in allowed.T])
        kinds, modes = np.nonzero(wanted)
        c, seconds = b.take(first[kinds]).replace(cp_mode=modes), np.zeros(wanted.shape)
        (seconds[wanted],) = kept.take(
            work_key(job, c),
            lambda new: [least_seconds(job, c.take(new), with_experts=with_experts)],
        )
        seconds = np.where(allowed, seconds.take(which, 0), np.inf)
        return np.asarray(_ROUNDING * seconds * self._trips[batches])


def _quantile(values: Floats, share: float) -> float:
    place = min(int(share * len(values)), len(values) - 1)
    return float(np.partition(values, place)[place])


def least_seconds(job: Job, c: Columns, *, with_experts: bool = True) -> Floats:
    """For a micro-batch to pass through the model: in any mode or pipeline, and in a CUDA graph."""
    if len(c) > _ROWS_AT_ONCE:
        pieces = (c.take(slice(at, at + _ROWS_AT_ONCE)) for at in range(0, len(c), _ROWS_AT_ONCE))
        return np.concatenate(
            [least_seconds(job, own, with_experts=with_experts) for own in pieces]
        )
    each = []
    for own in job.by_gpu:
        best_case = {"adds_apart": False, "pipelined": False, "micro_batches": np.inf}
        layout = replace(unit_layout(own, c), recompute=0, **best_case)
        units = Account(own).units(layout, times_only=True, with_experts=with_experts)
        each.append([cost.forward + cost.input_gradient + cost.weight_gradient for cost in units])
    seconds = np.array(job.chain.copies) @ np.min(each, axis=0)
    return np.asarray(np.maximum(seconds - job.chain.layers * graphed_waits_s(job), 1e-100))


def graphed_waits_s(job: Job) -> float:
    """The most that a CUDA graph saves a block in waits for the experts' counts."""
    return 2e-6 * job.constants.routing_stall_us * bool(job.chain.cuts("experts"))
