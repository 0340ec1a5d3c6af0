"""Where a step's time goes."""

from dataclasses import replace

import numpy as np

from shardwright.costs.account import Account
from shardwright.costs.op_prices import TRAFFIC
from shardwright.job.job import Job
from shardwright.kernels.arrays import Counts
from shardwright.kernels.pipeline import (
    COMPUTE_FIELDS,
    COMPUTE_STEP_FIELDS,
    STATE_FIELDS,
    PipelineJob,
)
from shardwright.planners.layouts.columns import NO_RECOMPUTE, Columns
from shardwright.planners.layouts.pricing.tables import unit_layout

_LOCAL_COPIES = ("first_unpack", "forward_unpack", "backward_unpack", "pack")
"""Part of data traffic's cost. With no replica to send to, they are compute."""

# These can overlap other work, so each is charged what the step gains when it becomes free.
_MADE_FREE_IN_TURN = {
    "offload": ("offload", "fetch", "flush", "late_copy"),
    "data traffic": (
        *("first_gather", "forward_gather", "backward_gather", "late_gather"),
        *_LOCAL_COPIES,
        *("reduce", "last_reduce", "late_reduce"),
    ),
    "pipeline traffic": ("near_send", "far_send", "handoff"),
    "host": ("host_forward", "host_backward", "overhead"),
    "optimizer": ("optimizer",),
}


def split_time(job: Job, layout: Columns, tables: PipelineJob, copies: Counts) -> dict[str, float]:
    """`copies` is [kind of GPU, unit, (as `layout` says, after its `recompute_layers`)]."""
    exposed, copies_s = {}, 0.0
    left_s = float(tables.evaluate().step_time[0])
    is_alone = layout.dp.item() * layout.cp.item() == 1
    for part, names in _MADE_FREE_IN_TURN.items():
        if part == "offload" and not job.recipe.uses_host:
            continue
        if part == "data traffic" and is_alone:
            tables = _made_free(tables, _LOCAL_COPIES)
            copies_s = left_s - (left_s := float(tables.evaluate().step_time[0]))
        tables = _made_free(tables, names)
        exposed[part] = left_s - (left_s := float(tables.evaluate().step_time[0]))
    busy = _mean_busy_time(job, layout, copies)
    bubble_s = max(left_s - sum(busy.values()), 0.0)
    return busy | {"compute": busy["compute"] + copies_s, "bubble": bubble_s} | exposed


def _made_free(tables: PipelineJob, names: tuple[str, ...]) -> PipelineJob:
    return replace(
        tables,
        compute=tables.compute * ~np.isin(COMPUTE_FIELDS, names),
        compute_steps=tables.compute_steps * ~np.isin(COMPUTE_STEP_FIELDS, names),
        state=tables.state * ~np.isin(STATE_FIELDS, names),
    )


def _mean_busy_time(job: Job, layout: Columns, copies: Counts) -> dict[str, float]:
    labels = {"recompute": "recompute"} | {name: f"{name} traffic" for name in TRAFFIC}
    busy = dict.fromkeys(["compute", *labels.values()], 0.0)
    both = layout.with_each("recompute", [layout.recompute.item(), NO_RECOMPUTE])
    units = (
        unit
        for own in job.by_gpu
        for unit in Account(own).units(unit_layout(own, both, mixed=job.is_mixed))
    )
    for unit, count in zip(units, copies.reshape(-1, 2), strict=True):
        total_s = unit.forward + unit.input_gradient + unit.weight_gradient
        passes = count * layout.micro_batches / layout.pp
        busy["compute"] += (passes * (total_s - sum(unit.parts_s.values()))).sum().item()
        for name, part_s in unit.parts_s.items():
            busy[labels[name]] += (passes * part_s).sum().item()
    return busy
