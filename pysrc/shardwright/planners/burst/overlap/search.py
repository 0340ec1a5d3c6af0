"""The fastest plan that fits, of a family that only grows with the GPUs and with the limit.

The family is data parallelism on each count of GPUs, and the core's proposals for each of a ladder
of widest layers and each of a ladder of limits. Only sound bounds skip any of it, so more GPUs or a
looser limit never give a slower plan.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from shardwright.kernels.arrays import Counts, Floats
from shardwright.kernels.overlap import Dealers, Passes, bound_step, propose, replay_uniform
from shardwright.planners.burst.formulas import share
from shardwright.planners.burst.overlap.costs import FORBIDDEN_S, Compute, StepCosts
from shardwright.planners.burst.placement import Placement
from shardwright.planners.burst.splits import Split, candidate_splits
from shardwright.planners.burst.tables import check_size, routes_among
from shardwright.planners.burst.wiring import wire

_FEW_LIMITS = np.array([1, 1.2, 1.5, 2, 3, 4, 8, math.inf])
LIMITS = np.union1d(_FEW_LIMITS, [1.1, 1.3, 1.4, 1.6, 1.8, 2.5, 6, 16, 32, 128])
"""All are tried where the widest layer is a power of two."""

_STEPS_IN_WORK = 64
"""These steps are additions, and so far cheaper than those of the branch search."""
_COUNT_BITS, _WIDTH_BITS, _TILED_WIDTH_BITS = 10, 4, 3
"""The significant bits of a count for data parallelism, of a widest layer, and of one that is
split within samples."""
_LEAST_GAIN = 1.03
"""For a widest layer to be tried, over the one with a bit fewer."""
_LANES = 4
"""Branches side by side can use that many GPUs for each sample."""
_COUNTS_AT_ONCE = 24
_TIE = 1 + 1e-10

Ranked: TypeAlias = tuple[Floats, Iterable[Placement]]
"""Placements with their times, fastest first."""


class Search:
    def __init__(self, costs: StepCosts) -> None:
        self._costs, self._limits = costs, costs.job.limits
        self._most_bytes = costs.job.room.allocation_limit_bytes
        self._splits_within_samples = set(self._limits.splits) != {"sample"}
        self._dealers = Dealers()
        self._best_s = math.inf
        """Without the step's overhead, as are the core's times."""
        self.best: Placement | None = None
        self.is_capped = False

    def run(self) -> None:
        costs, choices = self._costs, candidate_splits(self._limits).shape[1]
        check_size(costs.job, costs.wiring, choices, routes_among(self._limits.gpus, costs.pricing))
        # Memory is dear to follow in each new order of the layers, and the fastest plan often fits.
        self._search(checks_memory=False)
        if self.best is not None and not self._fits(self.best):
            self._search(checks_memory=True)

    def _search(self, *, checks_memory: bool) -> None:
        most_s = FORBIDDEN_S if self._costs.units.ties else math.inf
        self.best, self._best_s, self.is_capped = None, most_s, False
        for times_s, placements in self._candidates():
            for seconds, placement in zip(times_s.tolist(), placements, strict=True):
                if seconds * _TIE >= self._best_s:
                    break
                if not checks_memory or self._fits(placement):
                    self._best_s, self.best = seconds, placement

    def _fits(self, placement: Placement) -> bool:
        return self._costs.memory.peak_bytes(placement) <= self._most_bytes

    def _candidates(self) -> Iterator[Ranked]:
        """Those that may beat the best so far. Data parallelism on fewer GPUs seldom does."""
        data_parallel = self._data_parallel()
        yield from itertools.islice(data_parallel, 1)
        yield from self._proposals()
        yield from data_parallel

    def _proposals(self) -> Iterator[Ranked]:
        work = _STEPS_IN_WORK * self._limits.work_cap
        for widest in self._widest_layers():
            ladder = LIMITS if _bits(widest) == 1 else _FEW_LIMITS
            limits = ladder[ladder <= self._limits.limit][::-1].copy()
            splits = self._splits_up_to(widest)
            tables = self._costs.tables(splits)
            for room in self._rooms(widest):
                cutoff_s, dealers = self._best_s / _TIE, self._dealers
                found = propose(tables, room, limits, self._most_bytes, cutoff_s, work, dealers)
                yield found.step_s, map(partial(self._costs.placement, splits), found.placed)
                work -= found.work
                self.is_capped = work <= 0
                if self.is_capped:
                    return

    def _splits_up_to(self, widest: int) -> Counts:
        """With the fewest GPUs that have the widest's share of the batch, as those waste least."""
        limits = self._limits.model_copy(update={"gpus": widest})
        if self._splits_within_samples:
            return candidate_splits(limits)
        fewest = share(limits.global_batch, share(limits.global_batch, widest))
        return candidate_splits(limits, also=[Split(int(fewest))])

    def _rooms(self, widest: int) -> list[int]:
        """The ranks that branches may spread over. Beside layers on 6 GPUs, they may fill 8."""
        rounded = 1 << widest.bit_length()
        if _bits(widest) == 2 and rounded <= self._limits.gpus and self._has_branches:
            return [widest, rounded]
        return [widest]

    @cached_property
    def _has_branches(self) -> bool:
        """A skip around a chain of layers is none."""
        wiring = self._costs.wiring
        feed_the_next = set(wiring.src[wiring.dst == wiring.src + 1].tolist())
        return len(feed_the_next) < len(wiring.head) - 1

    def bound_s(self, known_s: float, limit: float, also: Iterable[Split]) -> float:
        """Over the settings' splits and `also`."""
        overhead_s = self._costs.overhead_s
        tables = self._costs.tables(candidate_splits(self._limits, also))
        passes_s = max(known_s - overhead_s, 0)
        return min(bound_step(tables, limit, self._most_bytes, passes_s) + overhead_s, known_s)

    def _data_parallel(self) -> Iterator[Ranked]:
        counts = self._useful_counts()[::-1]
        in_order = np.argsort(wire(self._costs.job.graph).task, kind="stable")
        while len(counts := counts[self._passes_s[self._share_of(counts)] < self._best_s]):
            some, counts = counts[:_COUNTS_AT_ONCE][::-1], counts[_COUNTS_AT_ONCE:]
            table = self._costs.task_passes(np.stack([_by_samples(some)] * 2))
            table[[0, -1], :, -1] = 1
            passes = Passes(*np.moveaxis(table, -1, 0))
            allowed = passes.amplification.max(axis=0) <= min(self._limits.limit, 1e300)
            allowed &= passes.held.sum(axis=0) <= self._most_bytes
            times_s = np.where(allowed, replay_uniform(table, self._costs.task_bucket), np.inf)
            ranking = times_s.argsort(kind="stable")
            placements = (Placement.uniform(in_order, count) for count in some[ranking])
            yield times_s[ranking], placements

    def _useful_counts(self) -> Counts:
        """Those within the limit that no smaller count with the same share of the batch beats."""
        counts, costs = self._counts, self._costs
        for_one_gpu = costs.amplification(self._compute, self._counts[self._first_of_share])
        counts = counts[for_one_gpu.max(axis=0)[self._share_of(counts)] <= self._limits.limit]
        if not len(counts):
            return np.empty(0, np.int64)
        times = costs.reductions(counts, share(counts, costs.pricing.links.domain_size))
        seconds = np.vstack([times.of_unit, times.of_bucket, times.update]).T
        totals, shares = seconds.sum(axis=1).tolist(), self._share_of(counts).tolist()
        useful, leader = [0], 0
        for at in range(1, len(counts)):
            is_alike = shares[at] == shares[leader]
            if not is_alike or (seconds[at] < seconds[leader]).any():
                useful.append(at)
            if not is_alike or totals[at] < totals[leader]:
                leader = at
        return np.asarray(counts[useful])

    def _widest_layers(self) -> Iterator[int]:
        """Widest first. Whether a width is on this ladder does not depend on the job's GPUs."""
        limits = self._limits
        if not limits.work_cap:
            yield limits.gpus
            return
        within_samples = self._splits_within_samples
        most = limits.gpus if within_samples else min(limits.gpus, _LANES * limits.global_batch)
        for width in reversed(_with_few_bits(most, _WIDTH_BITS).tolist()):
            if within_samples:
                if limits.every_count or _bits(width) <= _TILED_WIDTH_BITS:
                    yield width
            elif self._path_s[self._share_of(width)] < self._best_s and self._gains(width):
                yield width

    def _gains(self, width: int) -> bool:
        if self._limits.every_count or _bits(width) <= 2:
            return True
        rounder = width & (width - 1)
        own_s, rounder_s = self._passes_s[self._share_of(np.array([width, rounder]))]
        return bool(own_s * _LEAST_GAIN <= rounder_s)

    @cached_property
    def _counts(self) -> Counts:
        limits = self._limits
        most = min(limits.gpus, limits.global_batch) if "sample" in limits.splits else 1
        return np.union1d(_with_few_bits(most, _COUNT_BITS), [most])

    @cached_property
    def _first_of_share(self) -> Counts:
        """Places in `_counts`."""
        return np.flatnonzero(np.diff(share(self._limits.global_batch, self._counts), prepend=0))

    def _share_of(self, counts: Counts | int) -> Counts:
        """Each count's place in `_first_of_share`."""
        return np.asarray(self._counts[self._first_of_share].searchsorted(counts, "right") - 1)

    @cached_property
    def _compute(self) -> Compute:
        """For each share of the batch."""
        rows = _by_samples(self._counts[self._first_of_share])
        return self._costs.compute(np.broadcast_to(rows, (len(self._costs.job.graph), *rows.shape)))

    @cached_property
    def _passes_s(self) -> Floats:
        """For each share: both passes of all layers, one after another, with no traffic."""
        sums = self._compute.paced.sum(axis=1)
        seconds = sums[:2].max(axis=0) + sums[2:].max(axis=0)
        return np.where(self._compute.too_large.any(axis=0), np.inf, seconds)

    @cached_property
    def _path_s(self) -> Floats:
        """For each share: one long path, with each layer at its best share of at least that."""
        paced = np.where(self._compute.too_large, np.inf, self._compute.paced)
        both = np.minimum.accumulate(paced[:2] + paced[2:], axis=-1)
        layers, weights = self._costs.job.graph.layers, self._costs.one_gpu_s.tolist()
        length: list[float] = []
        for layer, weight in zip(layers, weights, strict=True):
            length.append(weight + max((length[at] for at in layer.inputs), default=0))
        path = [int(np.argmax(length))]
        while inputs := layers[path[-1]].inputs:
            path.append(max(inputs, key=length.__getitem__))
        longest: Floats = both[:, path].sum(axis=1).max(axis=0)
        return longest


def _by_samples(counts: Counts) -> Counts:
    rows = np.ones((len(counts), len(Split._fields)), np.int64)
    rows[:, 0] = counts
    return rows


def _bits(number: int) -> int:
    return number.bit_length() - (number & -number).bit_length() + 1


def _with_few_bits(most: int, bits: int) -> Counts:
    """The numbers from 1 to `most` that have at most that many significant bits.

    >>> _with_few_bits(13, 2).tolist()
    [1, 2, 3, 4, 6, 8, 12]
    """
    numbers = np.unique(np.arange(1, 1 << bits)[:, None] << np.arange(most.bit_length()))
    return numbers[numbers <= most]
