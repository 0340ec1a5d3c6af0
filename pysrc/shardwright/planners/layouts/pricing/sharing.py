"""Which ranks of a layout share each parameter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwright.costs.account import Account
from shardwright.costs.state import Sharing, StatePricer
from shardwright.job.job import Job
from shardwright.kernels.arrays import Counts, Floats
from shardwright.models.parts import ParameterGroup, Size
from shardwright.planners.layouts.columns import AUTO, Columns
from shardwright.planners.layouts.placement import RankGrid


def state_axes(c: Columns) -> dict[str, Any]:
    return {"tp": c.tp, "ep": c.ep, "expert_tp": c.expert_tp, "pipelined": c.pp > 1}


def held_groups(units: Sequence[Sequence[ParameterGroup]]) -> list[list[ParameterGroup]]:
    return [
        [g._replace(size=g.size * Size.axis("pipelined")) if g.tied else g for g in groups]
        for groups in units
    ]


def state_pricers(account: Account, c: Columns) -> dict[bool, StatePricer]:
    """By whether the parameters are routed."""
    grid = RankGrid(account.job, c)
    pricers = {False: account.state(_sharing(c, grid, c.data_group, grid.stride["data"]))}
    if account.job.chain.cuts("experts"):
        pricers[True] = account.state(_sharing(c, grid, c.expert_data_group, c.ep * c.expert_tp))
    return pricers


def overlap_costs(job: Job, c: Columns) -> Floats | float:
    """Compute lost for each second of data-parallel traffic. Experts, if any, make most of it."""
    if job.recipe.offloads:  # copies to the host are charged at the same rate
        return job.constants.overlap_cost
    grid = RankGrid(job, c)
    stride = c.ep * c.expert_tp if job.chain.cuts("experts") else grid.stride["data"]
    return job.constants.overlap_cost * grid.ring_share(stride)


def _sharing(c: Columns, grid: RankGrid, ranks: Counts, stride: Counts) -> Sharing:
    # Experts have as many copies as the rest of the model, so fewer ranks share each.
    copies = c.data_group // np.where(c.shard_group == AUTO, c.data_group, c.shard_group)
    shards = np.where(c.zero_stage > 0, ranks // np.gcd(ranks, copies), 1)
    return Sharing(
        zero_stage=c.zero_stage,
        ranks=ranks,
        shards=shards,
        domains=grid.domains(ranks, stride),
        shard_domains=grid.domains(shards, stride),
        replica_domains=grid.domains(ranks // shards, stride * shards),
        accumulates=c.micro_batches > 1,
        pipelined=c.pp > 1,
    )
