"""The ways to give each pipeline rank one kind of GPU."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import permutations
from typing import TypeAlias

import numpy as np

from shardwright.errors import InputError
from shardwright.hardware import GPUS
from shardwright.job.job import Job
from shardwright.planners.layouts.columns import Columns
from shardwright.planners.layouts.validity.rule import Rule

GpuOrder: TypeAlias = tuple[int, ...]
"""For each pipeline rank, an index into the job's pools."""

MOST_ORDERS = 70
"""Every order of eight machines of two kinds."""


class GpuOrders:
    """The column `gpu_order` holds an index into `of(pp)`."""

    def __init__(self, job: Job, given: Sequence[str] | None = None) -> None:
        self._job, self._given = job, given
        if given is not None and not job.is_mixed:
            raise InputError(
                "gpu_order is for a mixed cluster, such as h100:8+a100:8; leave it out."
            )

    def of(self, pp: int) -> tuple[GpuOrder, ...]:
        """One empty order for GPUs of one kind, or if `cluster_rules` refuse this pp."""
        blocks = self._blocks(pp)
        if not blocks:
            return ((),)
        return _orders(blocks) if self._given is None else (self._checked(self._given, pp),)

    def spread(self, c: Columns) -> Columns:
        """Each row once for each order."""
        if not self._job.is_mixed:
            return c
        return c.with_each_of("gpu_order", c.pp, lambda pp: range(len(self.of(pp))))

    def names(self, pp: int, index: int) -> tuple[str, ...] | None:
        if not self._job.is_mixed:
            return None
        return tuple(self._job.pools[kind].gpu.name for kind in self.of(pp)[index])

    def tries_all(self, pp: int) -> bool:
        return _count_orders(self._blocks(pp)) <= MOST_ORDERS

    def _blocks(self, pp: int) -> tuple[tuple[int, int], ...]:
        """For each kind, how many ranks move as one to keep machines whole, and how many such."""
        if not self._job.is_mixed:
            return ()
        pools, blocks = self._job.pools, []
        stage, left = divmod(sum(pool.size for pool in pools), pp)
        for gpu, size in pools:
            if left or size % stage:
                return ()
            whole = math.lcm(stage, gpu.gpus_per_node)
            whole = size if size % whole else whole
            blocks.append((whole // stage, size // whole))
        return tuple(blocks)

    def _checked(self, given: Sequence[str], pp: int) -> GpuOrder:
        kinds = [pool.gpu.name for pool in self._job.pools]
        names = [name if name in kinds else GPUS.find(name) for name in given]
        ranks = [length * count for length, count in self._blocks(pp)]
        if Counter(names) != dict(zip(kinds, ranks, strict=True)):
            needed = " and ".join(f"{n} × {kind}" for kind, n in zip(kinds, ranks, strict=True))
            raise InputError(
                f"gpu_order names the GPU of each pipeline rank, and at pp {pp} those are "
                f"{needed}, but it is {','.join(given)}. Correct it, or leave it out."
            )
        return tuple(kinds.index(str(name)) for name in names)


def cluster_rules(job: Job, c: Columns) -> Iterator[Rule]:
    if not job.is_mixed:
        return
    sizes = [pool.size for pool in job.pools]
    least_pp = sum(sizes) // math.gcd(*sizes)
    yield Rule(
        np.full(len(c), "pp" in job.framework.rules.parallelism),
        f"a mixed cluster needs a pipeline, and {job.framework.title} has none",
        "",
        "Use one kind of GPU, or another framework",
    )
    yield Rule(
        c.pp % least_pp == 0,
        f"each pipeline stage has one kind of GPU, and all are the same size, so on "
        f"{job.gpu.name} pp must be a multiple of {least_pp}",
        "pp",
        "Use such a pp, counts with a larger common factor, or one kind alone",
    )
    yield Rule(
        np.full(len(c), job.framework.behaviour.rank_order[-1] == "pp"),
        f"{job.framework.title} puts several pipeline stages in a machine before it fills one",
        "",
        "Use one kind of GPU, or a framework whose rank_order ends in pp",
    )


def _count_orders(blocks: Sequence[tuple[int, int]]) -> int:
    counts = [count for _, count in blocks]
    return math.prod(math.comb(sum(counts[: at + 1]), n) for at, n in enumerate(counts))


@lru_cache(maxsize=256)
def _orders(blocks: tuple[tuple[int, int], ...]) -> tuple[GpuOrder, ...]:
    """
    >>> _orders(((2, 1), (1, 2)))
    ((0, 0, 1, 1), (1, 0, 0, 1), (1, 1, 0, 0))
    """
    counts = [count for _, count in blocks]
    every = _count_orders(blocks) <= MOST_ORDERS
    listed = _every_order(counts) if every else _orders_in_runs(counts)
    return tuple(
        tuple(kind for kind in order for _ in range(blocks[kind][0]))
        for order in dict.fromkeys(listed)
    )


def _every_order(counts: Sequence[int]) -> Iterator[GpuOrder]:
    if not any(counts):
        yield ()
    for kind in np.flatnonzero(counts).tolist():
        rest = [count - (other == kind) for other, count in enumerate(counts)]
        yield from ((kind, *order) for order in _every_order(rest))


def _orders_in_runs(counts: Sequence[int]) -> Iterator[GpuOrder]:
    """Each kind in one run. The ends differ most from the rest, so one may also go round."""
    for kinds in permutations(range(len(counts))):
        order = tuple(kind for kind in kinds for _ in range(counts[kind]))
        yield from (order, order[1:] + order[:1], order[-1:] + order[:-1])
