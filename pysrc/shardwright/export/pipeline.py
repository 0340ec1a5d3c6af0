"""A layout plan's pipeline: its schedule, and where its stages run."""

import numpy as np

from shardwright.burst.lowering import format_ranks
from shardwright.errors import InputError
from shardwright.export.loading import Plan
from shardwright.export.result import Export
from shardwright.export.schedule_csv import schedule_csv
from shardwright.layouts import LayoutPlan


def pipeline_schedule(plan: Plan) -> Export:
    if not isinstance(plan, LayoutPlan):
        raise InputError(
            "only a plan from `plan` or `simulate` has a pipeline schedule. "
            "Export this one to perfetto or task-dot for the order of its tasks."
        )
    note = (
        f"It holds the order alone: {plan.micro_batches} micro-batches through stages of "
        f"{', '.join(map(str, plan.layout.layers_per_stage))} layers."
    )
    return Export(schedule_csv(plan), [note])


def stage_ranks(plan: LayoutPlan) -> list[int]:
    """The pipeline rank of each stage."""
    ranks = {
        int(name.removesuffix("F0")): rank
        for rank, passes in enumerate(plan.order())
        for name in passes
        if name.endswith("F0")
    }
    return [ranks[stage] for stage in range(len(ranks))]


def stage_gpus(plan: LayoutPlan) -> list[str]:
    """The GPUs of each stage, such as `8-15`."""
    layout, order = plan.layout, plan.workload.framework.behaviour.rank_order
    stride = np.prod([getattr(layout, axis) for axis in order[: order.index("pp")]], dtype=int)
    grid = np.arange(plan.gpus).reshape(-1, layout.pp, stride)
    of_rank = [format_ranks(grid[:, rank].ravel().tolist()) for rank in range(layout.pp)]
    return [of_rank[rank] for rank in stage_ranks(plan)]
