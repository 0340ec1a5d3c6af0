"""Where a layout plan's stages run."""

import numpy as np

from shardwright.burst.lowering import format_ranks
from shardwright.layouts import LayoutPlan


def stage_ranks(plan: LayoutPlan) -> list[int]:
    """The pipeline rank of each stage."""
    return [stage % plan.layout.pp for stage in range(len(plan.layout.layers_per_stage))]


def stage_gpus(plan: LayoutPlan) -> list[str]:
    """The GPUs of each stage, such as `8-15`."""
    layout, order = plan.layout, plan.workload.framework.behaviour.rank_order
    stride = np.prod([getattr(layout, axis) for axis in order[: order.index("pp")]], dtype=int)
    grid = np.arange(plan.gpus).reshape(-1, layout.pp, stride)
    of_rank = [format_ranks(grid[:, rank].ravel().tolist()) for rank in range(layout.pp)]
    return [of_rank[rank] for rank in stage_ranks(plan)]
