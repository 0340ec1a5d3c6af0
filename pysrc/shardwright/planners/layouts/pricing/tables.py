"""Fills the dense cost tables that the core searches."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.costs.account import Account
from shardwright.costs.collectives import used_domain_size
from shardwright.costs.offload import offloaded_activations, offloaded_shares, offloaded_state
from shardwright.costs.state import Footprint
from shardwright.costs.units import UnitCost, UnitLayout
from shardwright.costs.widths import must_add_apart
from shardwright.hardware import Collective
from shardwright.hardware.host import Host
from shardwright.job.job import Job
from shardwright.kernels.arrays import Counts, Floats, Indices, blank, distinct_rows
from shardwright.kernels.pipeline import (
    BEST_SPLIT,
    COMPUTE_FIELDS,
    COMPUTE_STEP_FIELDS,
    EVEN_SPLIT,
    FEWEST_BLOCKS,
    PIPELINE_FIELDS,
    SAME_GPUS,
    STATE_FIELDS,
    STATE_STEP_FIELDS,
    PipelineJob,
)
from shardwright.models.graph import LayerGraph
from shardwright.models.model import Model
from shardwright.models.tuned import TunedUnit
from shardwright.planners.layouts.columns import (
    FEWEST,
    FULL_RECOMPUTE,
    NAMED_VALUES,
    NO_RECOMPUTE,
    Columns,
    filled,
)
from shardwright.planners.layouts.placement import RankGrid
from shardwright.planners.layouts.pricing.priced_rows import PricedRows
from shardwright.planners.layouts.pricing.sharing import (
    held_groups,
    overlap_costs,
    state_axes,
    state_pricers,
)
from shardwright.planners.layouts.validity.gpu_orders import GpuOrders

Fields = dict[str, Any]

_ROWS_AT_ONCE = 1 << 13
"""So that the arrays of each step stay in the cache."""


def build_tables(
    job: Job,
    settings: Columns,
    pipelines: Columns,
    ranges: tuple[Any, Any],
    splits: Sequence[Sequence[int] | None] | None = None,
    gpu_orders: GpuOrders | None = None,
    priced: PricedRows | None = None,
) -> PipelineJob:
    """Each of `pipelines` runs the `settings` from `ranges[0]` up to `ranges[1]`.

    Rows that are in the job's `priced` are taken from it, and the others are added.
    """
    each = [
        _cost_tables(own, settings, priced, kind, mixed=job.is_mixed)
        for kind, own in enumerate(job.by_gpu)
    ]
    costs = each[0] if len(each) == 1 else _joined(each)
    recomputed = np.empty(0, np.int32)
    if len(costs.plain_rows):
        counts = settings.recompute_layers
        said = np.where(counts > 0, counts, job.chain.layers)
        recomputed = np.where(counts == FEWEST, FEWEST_BLOCKS, said).astype(np.int32)
    kind_offsets, rank_kinds = np.full(len(pipelines), SAME_GPUS), list[int]()
    if job.is_mixed:
        orders = gpu_orders or GpuOrders(job)
        kind_offsets = np.cumsum(pipelines.pp) - pipelines.pp
        for pp, index in zip(pipelines.pp.tolist(), pipelines.gpu_order.tolist(), strict=True):
            rank_kinds += orders.of(pp)[index]

    free_split = BEST_SPLIT if job.framework.rules.uneven_stages else EVEN_SPLIT
    offsets, given = np.full(len(pipelines), free_split), list[int]()
    for index, split in enumerate(splits or ()):
        if split is not None:
            offsets[index] = len(given)
            given.extend(split)
    # Without a second chunk to work on, a rank has nothing to hide a send behind.
    overlapped = job.recipe.pp_overlap & (pipelines.virtual_stages > 1)
    shapes = {
        "schedule": pipelines.schedule,
        "ranks": pipelines.pp,
        "virtual_stages": pipelines.virtual_stages,
        "micro_batches": pipelines.micro_batches,
        "first_setting": ranges[0],
        "end_setting": ranges[1],
        "blocking_sends": ~overlapped,
        "split": offsets,
        "rank_kinds": kind_offsets,
    }
    return PipelineJob(
        **costs._asdict(),
        layer_unit=np.array(job.chain.layer_unit, np.int32),
        pipelines=_table(PIPELINE_FIELDS, shapes, len(pipelines)).astype(np.int32),
        splits=np.array(given, np.int32),
        forward_only=job.recipe.forward_only,
        rank_kinds=np.array(rank_kinds, np.int32),
        leading_layers=job.tower_layers,
        recomputed=recomputed,
    )


class _CostTables(NamedTuple):
    """As in `PipelineJob`."""

    compute: Floats
    compute_steps: Floats
    state: Floats
    state_steps: Floats
    rows: Indices
    plain_rows: Indices


def _cost_tables(
    job: Job, s: Columns, priced: PricedRows | None, kind: int, *, mixed: bool
) -> _CostTables:
    """Of one kind of GPU. If it is `mixed` with others, the pipeline leaves its machines."""
    extra_key: list[Any] = []
    if job.recipe.uses_host:
        fits_host = host_bytes(job, s) <= job.room.host_limit_bytes(s.gpus)
        extra_key = [s.gpus, fits_host]
    if job.room.runtime_gib(1) != job.room.runtime_gib(2):
        extra_key.append(s.gpus > 1)
    if job.recipe.ep_overlap:
        common = np.gcd(s.pp, s.micro_batches)  # only their ratio counts
        extra_key += [s.pp // common, s.micro_batches // common]
    if job.constants.host_parameter_us:
        extra_key.append(s.zero_stage == 3)
    key = [*work_key(job, s), s.pp > 1, _sharded(job, s), must_add_apart(job, s.zero_stage, s.pp)]
    key += extra_key
    compute_rows, compute_of = distinct_rows(s.recompute, *key)
    recompute, plain_rows = s.recompute[compute_rows], np.empty(0, np.int64)
    if ((s.recompute_layers > 0) | (s.recompute_layers == FEWEST)).any():
        # Each row of full recompute also needs its twin with none, which is often there already.
        plain = np.where(recompute == FULL_RECOMPUTE, NO_RECOMPUTE, recompute)
        modes, twice = np.append(recompute, plain), np.tile(compute_rows, 2)
        first, which = distinct_rows(modes, *(column[twice] for column in key))
        own, twins = which.reshape(2, -1)
        compute_rows, compute_of, plain_rows = twice[first], own[compute_of], np.arange(len(first))
        plain_rows[own], recompute = twins, modes[first]
    state_key = [s.gpus, s.tp, s.pp, s.ep, s.expert_tp, s.zero_stage, s.shard_group]
    state_key += [s.micro_batches == 1, *_placement_key(job, s)]
    state_rows, state_of = distinct_rows(*state_key)

    def price_compute(rows: Any) -> tuple[Floats, Floats]:
        c = s.take(compute_rows[rows]).replace(recompute=recompute[rows])
        table, steps = _compute_tables(Account(job), c, mixed=mixed)
        if job.recipe.uses_host:
            # What does not fit on the host has no room on the GPU either.
            steps[:, COMPUTE_STEP_FIELDS.index("memory_limit")] *= fits_host[compute_rows[rows]]
        return table, steps

    def price_state(rows: Any) -> tuple[Floats, Floats]:
        return _state_tables(Account(job), s.take(state_rows[rows]), mixed=mixed)

    state: Sequence[Floats]
    compute: Sequence[Floats]
    if priced is None:
        state, compute = price_state(slice(None)), price_compute(slice(None))
    else:
        state = priced.state.take(_names(kind, state_key, state_rows), price_state)
        names = [recompute, *_names(kind, key, compute_rows)]
        compute = priced.compute.take(names, price_compute)
    return _CostTables(
        compute=compute[0],
        compute_steps=compute[1],
        state=state[0],
        state_steps=state[1],
        rows=np.column_stack([compute_of, state_of]).astype(np.int32)[:, None],
        plain_rows=plain_rows.astype(np.int32),
    )


def work_key(job: Job, c: Columns) -> list[Any]:
    """What the shapes of a unit's kernels and collectives depend on."""
    key = [c.seq_len, c.micro_batch, c.sequence_parallel, c.cp_mode, c.tp, c.cp, c.ep, c.expert_tp]
    return [*key, *_placement_key(job, c)]


def _names(kind: int, key: Sequence[Any], rows: Counts) -> list[Counts]:
    return [np.full(len(rows), kind), *(column[rows] for column in key)]


def host_bytes(job: Job, c: Columns) -> Floats:
    """What offload keeps on one machine. In a pipeline, each of its GPUs counts as a mean rank."""
    account, copies, held = Account(job), job.chain.copies, blank(len(c))
    for routed, pricer in state_pricers(account, c).items():
        for count, groups in zip(copies, held_groups(account.groups()), strict=True):
            own = (group for group in groups if group.routed == routed)
            held += count * offloaded_state(job, pricer, own, state_axes(c)).held / c.pp
    if any(shares := offloaded_shares(job)):
        units = zip(copies, shares, account.units(unit_layout(job, c)), strict=True)
        held += sum(count * share * cost.activations for count, share, cost in units)
    held *= Host.of(job.hardware, c.gpus).sharers
    return held


def _joined(each: Sequence[_CostTables]) -> _CostTables:
    *tables, rows, plain_rows = zip(*each, strict=True)
    sizes = np.array([(len(own.compute), len(own.state)) for own in each], np.int32)
    starts = np.cumsum(sizes, axis=0, dtype=np.int32) - sizes
    plain = np.concatenate([own + at for own, at in zip(plain_rows, starts[:, 0], strict=True)])
    joined_rows = np.concatenate(rows, axis=1) + starts
    return _CostTables._make([*map(np.concatenate, tables), joined_rows, plain])


def unit_layout(job: Job, c: Columns, *, mixed: bool = False) -> UnitLayout:
    grid = RankGrid(job, c)
    return UnitLayout(
        seq_len=c.seq_len,
        micro_batch=c.micro_batch,
        recompute=c.recompute,
        tp=c.tp,
        cp=c.cp,
        ep=c.ep,
        expert_tp=c.expert_tp,
        sequence_parallel=c.sequence_parallel,
        **{
            f"{mode}_cp": 1 * (c.cp_mode == index)
            for index, mode in enumerate(NAMED_VALUES["cp_mode"])
            if mode != "ring"
        },
        sharded=_sharded(job, c),
        adds_apart=must_add_apart(job, c.zero_stage, c.pp),
        pp=c.pp,
        micro_batches=c.micro_batches,
        pipelined=c.pp > 1,
        pipelined_over_nodes=(c.pp > 1) & (mixed | (c.gpus > job.hardware.domain_size)),
        tp_domains=grid.domains(c.tp, grid.stride["tp"]),
        cp_domains=grid.domains(c.cp, grid.stride["cp"]),
        ep_domains=grid.domains(c.ep, c.expert_tp),
        expert_tp_domains=grid.domains(c.expert_tp, 1),
    )


def is_tuned(job: Job) -> bool:
    return isinstance(job.chain, Model) and any(isinstance(u, TunedUnit) for u in job.chain.units)


def _sharded(job: Job, c: Columns) -> Counts:
    """0 throughout if no unit's work depends on it, so that more layouts share a row."""
    if not is_tuned(job):
        return filled(0, len(c))
    return ((c.zero_stage > 0) & (c.data_group > 1)).astype(np.int64)


def _placement_key(job: Job, c: Columns) -> list[Any]:
    """What else the place of a group depends on. Less, where tp and cp come first."""
    key: list[Any] = [c.gpus > job.hardware.domain_size]
    if job.hardware.domain_size > job.hardware.gpus_per_node:
        key.append(used_domain_size(job.hardware, c.gpus))
    if job.framework.behaviour.rank_order != ("tp", "cp", "dp", "pp"):
        key += [c.dp, c.pp, c.cp]
    return key


def _compute_tables(account: Account, c: Columns, *, mixed: bool) -> tuple[Floats, Floats]:
    if (rows := len(c)) > _ROWS_AT_ONCE:
        pieces = (c.take(slice(at, at + _ROWS_AT_ONCE)) for at in range(0, rows, _ROWS_AT_ONCE))
        parts = [_compute_tables(account, piece, mixed=mixed) for piece in pieces]
        return np.concatenate([p[0] for p in parts]), np.concatenate([p[1] for p in parts])
    job, layout = account.job, unit_layout(account.job, c, mixed=mixed)
    costs = account.units(layout)
    tensor_host_s, sends = account.tensor_host_s(layout), _sends(account, layout, costs)
    units, hooks_s, shares = [], account.zero3_host_s(), offloaded_shares(job)
    for index, cost in enumerate(costs):
        collectives_s = cost.tensor_collectives * tensor_host_s
        if hooks_s[index]:
            collectives_s = collectives_s + hooks_s[index] * (c.zero_stage == 3)
        host_s = account.host_seconds(cost.launches, cost.redone_launches, collectives_s)
        fields = {name: value for name, value in vars(cost).items() if name in COMPUTE_FIELDS}
        fields |= {"host_forward": host_s[0], "host_backward": host_s[1]}
        if shares[index]:
            fields |= offloaded_activations(cost, Host.of(job.hardware, c.gpus), shares[index])
        units.append(fields | {name: seconds[index] for name, seconds in sends.items()})
    step = {
        "handoff": layout.pipelined * job.constants.handoff_us * 1e-6,
        "overhead": job.constants.step_overhead_ms * 1e-3,
        "host_serial": job.constants.host_serial,
        "overlap_cost": overlap_costs(job, c),
        "memory_limit": job.room.allocation_limits(c.gpus),
    }
    table = _unit_table(COMPUTE_FIELDS, "inputs", units, rows)
    return table, _table(COMPUTE_STEP_FIELDS, step, rows)


def _sends(account: Account, layout: UnitLayout, costs: Sequence[UnitCost]) -> Fields:
    """Each is [unit, layout]."""
    if not layout.pipelined.any():
        return {}
    collective, split = account.costs.collective, layout.sequence_parallel == 1
    scattered = split | account.job.framework.behaviour.scatters_sends
    whole = np.stack([cost.output_bytes for cost in costs])
    size = whole / np.where(scattered, layout.tp, 1)
    # A message that was cut up only for the journey is put together again on arrival.
    rejoin_s = (scattered & ~split) * collective(
        Collective.ALL_GATHER, whole, layout.tp, layout.tp_domains
    )
    near_s, far_s = (collective(Collective.SEND, size, 2, domains) for domains in (1, 2))
    return {
        "near_send": near_s + rejoin_s,
        "far_send": far_s + rejoin_s,
        "link_taken": far_s * layout.pipelined_over_nodes,
    }


def _state_tables(account: Account, c: Columns, *, mixed: bool) -> tuple[Floats, Floats]:
    job, grid, all_groups = account.job, RankGrid(account.job, c), account.groups()
    axes, pricers, held = state_axes(c), state_pricers(account, c), held_groups(all_groups)
    units: list[Fields] = [{"keeps_copy": pricers[False].keeps_copy} for _ in held]
    for routed, pricer in pricers.items():
        # All units are timed in one call, as a call costs more than its arithmetic.
        sizes = blank((len(Footprint._fields), len(held), len(c)))
        for unit, groups in enumerate(held):
            footprint = pricer.footprint((g for g in groups if g.routed == routed), axes)
            for field, size in enumerate(footprint):
                sizes[field, unit] = size
        stacked = Footprint(*sizes)
        for name, values in (stacked._asdict() | pricer.seconds(stacked)).items():
            for fields, value in zip(units, values if name in STATE_FIELDS else (), strict=False):
                fields[name] = fields[name] + value if name in fields else value
        for fields, groups in zip(units, held if job.recipe.offloads else (), strict=False):
            away = offloaded_state(job, pricer, (g for g in groups if g.routed == routed), axes)
            for name, seconds in away.seconds(Host.of(job.hardware, c.gpus)).items():
                fields[name] = fields.get(name, 0) + seconds

    # Outside a pipeline, a tied table stays gathered, and FSDP2 keeps what backward needs first.
    embedding, head, dense = units[0], units[1], pricers[False]
    alone = (c.pp == 1) & (not job.recipe.forward_only)
    has_root = job.chain.tied_embeddings or isinstance(job.model, LayerGraph)
    head["keeps_copy"] = dense.keeps_copy | (alone & (dense.casts or has_root))
    embedding["keeps_copy"] = dense.keeps_copy | (alone & has_root)
    head["gather_buffer"] = head.get("gather_buffer", 0) * ~(alone & has_root)
    for table in (group.size.at(axes) for group in all_groups[1] if group.tied and group.trainable):
        apart = np.minimum(grid.domains(c.pp, grid.stride["pp"]) + mixed, 2)
        sync_s = dense.tied_sync_s(table, np.minimum(c.pp, 2), apart)
        embedding["late_reduce"] = embedding.get("late_reduce", 0) + sync_s
        shared = dense.tied_gradient_bytes(table) * alone
        embedding["shared_working"] = head["shared_working"] = head["shared_carried"] = shared

    domain_size = grid.domain_size
    step = {
        "stages_per_domain": np.where(c.gpus > domain_size, domain_size // grid.stride["pp"], c.pp),
        "keeps_last_block": alone & (has_root and dense.casts),
        "shared_slowdown": 1 - 1 / c.pp,
    }
    table = _unit_table(STATE_FIELDS, "weights", units, len(c))
    return table, _table(STATE_STEP_FIELDS, step, len(c))


def _unit_table(
    names: Sequence[str], first_size: str, units: Sequence[Fields], rows: int
) -> Floats:
    table = blank((len(units), len(names), rows))
    for columns, fields in zip(table, units, strict=True):
        for name, value in fields.items():
            columns[names.index(name)] = value
    # Whole bytes add up exactly, in any order.
    sizes = table[:, names.index(first_size) :]
    np.rint(sizes, out=sizes)
    return np.ascontiguousarray(table.transpose(2, 0, 1))


def _table(names: Sequence[str], values: Mapping[str, Any], rows: int) -> Floats:
    table = blank((rows, len(names)))
    for name, value in values.items():
        table[:, names.index(name)] = value
    return table
