"""Which kind of context parallelism a framework launches for a model."""

import math

import numpy as np

from shardwright.job.framework import ContextMode
from shardwright.job.job import Job
from shardwright.kernels.arrays import Counts, Flags
from shardwright.planners.layouts.columns import Columns
from shardwright.planners.layouts.placement import RankGrid


def launched_mode(job: Job, mode: ContextMode) -> ContextMode:
    """Where the framework has no ring for this model, it gathers the keys and values instead."""
    rules = job.framework.rules
    if mode != "ring" or "all_gather" not in (*rules.cp_modes, *rules.cp_modes_on_request):
        return mode
    has_ring = rules.ring_with_windows or not job.chain.cuts("window")
    return mode if has_ring and "ring" in rules.cp_modes else "all_gather"


def swapping_ranks(job: Job, c: Columns) -> Counts:
    """Under cp_mode hierarchical, the ranks in each all-to-all."""
    grid = RankGrid(job, c)
    near = np.rint(c.cp / grid.domains(c.cp, grid.stride["cp"])).astype(np.int64)
    kv_heads = np.maximum(math.gcd(*job.chain.cuts("kv_heads")) // c.tp, 1)
    return np.gcd(np.gcd(near, c.cp), kv_heads)


def has_two_levels(job: Job, c: Columns) -> Flags:
    """If not, hierarchical is a plain ring or a plain all-to-all."""
    ranks = swapping_ranks(job, c)
    return (ranks > 1) & (ranks < c.cp)
