"""Fills the dense cost tables that the C++ search reads. The amplification limit is their `inf`."""

import numpy as np

from shardwright.costs.ops import Numbers
from shardwright.errors import InputError
from shardwright.kernels.arrays import Counts, Floats, Indices
from shardwright.kernels.branches import MAX_TABLE_ENTRIES, GraphTables, tables_within_budgets
from shardwright.kernels.layers import Move, moved_values
from shardwright.planners.burst.formulas import (
    Pricing,
    allows,
    as_split,
    compute_time,
    one_gpu_time,
    send_time,
    share,
    sync_time,
)
from shardwright.planners.burst.job import BurstJob
from shardwright.planners.burst.splits import Split
from shardwright.planners.burst.wiring import Wiring

ROUNDING = 1e-12
"""The share by which a plan may pass its limit, so that one which reaches it exactly counts."""

_ENTRIES_AT_ONCE = 1 << 20
_BATCH = Move._fields.index("batch")
# For each route.
_KEEPS_OR_MOVES, _IS_REMOTE = np.array([0, 1, 1]), np.array([False, False, True])[:, None, None]


def pricing_of(job: BurstJob) -> Pricing:
    return Pricing(job.limits.global_batch, job.rates, job.costs.links)


def fill_tables(job: BurstJob, wiring: Wiring, splits: Counts) -> GraphTables:
    """With no overlap, where a task holds its GPUs for both passes and its sync."""
    gpus, pricing = job.limits.gpus, pricing_of(job)
    # A chain never leaves its ranks.
    routes = 1 if len(wiring.src) < len(wiring.head) else routes_among(gpus, pricing)
    send_s = _move_times(job, wiring, splits, routes, pricing)
    layers = wiring.task, *_layer_times(job, wiring, splits, pricing)
    edges = wiring.dst, wiring.move, wiring.crossings, send_s
    width, own, transfer = tables_within_budgets(len(wiring.head), *layers, *edges)
    return GraphTables(
        width, own, wiring.src, wiring.dst, transfer, gpus, pricing.links.domain_size
    )


def routes_among(gpus: int, pricing: Pricing) -> int:
    """The routes are: in place; moved within a domain; moved between domains."""
    return 2 if gpus <= pricing.links.domain_size else 3


def check_size(job: BurstJob, wiring: Wiring, choices: int, routes: int) -> None:
    if (entries := len(wiring.src) * routes * choices**2) > MAX_TABLE_ENTRIES:
        raise InputError(
            f"{job.graph.name} has {len(wiring.src):,} edges and {choices:,} ways to split a "
            f"layer, so its tables need {entries:,} entries; the limit is {MAX_TABLE_ENTRIES:,}. "
            "Allow fewer kinds of split, or leave out every_count."
        )


def send_times(job: BurstJob, wiring: Wiring, splits: Counts, routes: int) -> Floats:
    """One way: [edge, route, the source's choice, the reader's choice]."""
    seconds: Floats = _move_times(job, wiring, splits, routes, pricing_of(job))[wiring.move]
    seconds[wiring.carries < 0] = 0
    return seconds


def _move_times(
    job: BurstJob, wiring: Wiring, splits: Counts, routes: int, pricing: Pricing
) -> Floats:
    """The same for each of `wiring.moves`."""
    choices, domain_size = splits.shape[1], pricing.links.domain_size
    check_size(job, wiring, choices, routes)
    moves, splits = wiring.moves.copy(), np.maximum(splits, 1)
    moves[:, _BATCH] = pricing.batch
    seconds = np.empty((len(moves), routes, choices, choices))
    step = max(1, _ENTRIES_AT_ONCE // choices**2)
    for first in range(0, len(moves), step):
        some, far = slice(first, first + step), False
        values = moved_values(moves[some], splits).take(_KEEPS_OR_MOVES[:routes], axis=1)
        if job.limits.gpus > domain_size:
            wide = splits.prod(axis=-1) > domain_size
            made_wide, read_wide = wide[moves[some, -2]], wide[moves[some, -1]]
            far = made_wide[:, None, :, None] | read_wide[:, None, None, :] | _IS_REMOTE[:routes]
        seconds[some] = send_time(values, wiring.move_bytes[some, None, None, None], far, pricing)
    return seconds


def by_task(wiring: Wiring, values: Numbers, combine: np.ufunc = np.add) -> Floats:
    """From [layer, ...]. The source and the sink get 0."""
    totals = np.zeros((len(wiring.head), *values.shape[1:]))
    totals[1:-1] = values[wiring.head[1:-1]]
    for later in wiring.followers:
        totals[wiring.task[later]] = combine(totals[wiring.task[later]], values[later])
    return totals


def task_widths(wiring: Wiring, gpus: Numbers) -> Indices:
    """From [layer, choice]. The source and the sink take one GPU, and no time."""
    width: Indices = gpus[wiring.head].astype(np.int32)
    width[0] = width[-1] = 1
    return width


def _layer_times(
    job: BurstJob, wiring: Wiring, splits: Counts, pricing: Pricing
) -> tuple[Floats, Counts, Floats]:
    """Each layer's time and GPUs under each choice, and the GPU-time that the limit allows it."""
    graph, limits = job.graph, job.limits
    layers, rows = graph.columns[:, None], splits.take(wiring.linear, axis=0)
    if np.count_nonzero(splits[..., 1:] != 1):
        wanted, split = as_split(rows), as_split(np.maximum(rows, 1))
        gpus: Numbers = split.gpus
    else:  # by samples alone, where plain 1s spare most of the arithmetic
        gpus = rows[..., 0].copy()
        wanted = split = Split(gpus)

    seconds = compute_time(layers, graph.timings, split, pricing).total_s
    alone_s = seconds[:, 0]  # the first choice is the whole layer
    if np.count_nonzero(np.isinf(alone_s)):
        alone_s = one_gpu_time(graph.columns, graph.timings, pricing).total_s
    budget_s = limits.limit * (1 + ROUNDING) * np.where(alone_s > limits.exempt_s, alone_s, np.inf)
    seconds += sync_time(layers, split, share(gpus, pricing.links.domain_size), pricing)
    allowed = allows(wiring.head_columns[:, None], wanted, pricing.batch)
    return np.where(allowed, seconds, np.inf), gpus, budget_s
