"""`simulate`: the time and memory of one layout."""

import os
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, Unpack

from shardwright.errors import InputError
from shardwright.files.envelope import saved_kind
from shardwright.files.text import PathLike
from shardwright.hardware.mixed import ClusterSource
from shardwright.job.layout import GivenLayout
from shardwright.job.settings import Options
from shardwright.models.graph import ShapeSource
from shardwright.models.loading import AnyModel, AnyModelSource, load_any_model
from shardwright.planners.layouts.prediction import LayoutPlan
from shardwright.planners.layouts.recorded.calls import price_call
from shardwright.planners.layouts.request import Request
from shardwright.planners.layouts.validity.rule import Tier

if TYPE_CHECKING:
    from shardwright.plans.saved import SavedPlan


def simulate(
    model: AnyModelSource | LayoutPlan,
    *,
    gpu: ClusterSource | None = None,
    gpus: int | None = None,
    global_batch: int | None = None,
    seq_len: int | None = None,
    input_shape: ShapeSource | None = None,
    tp: int | None = None,
    pp: int | None = None,
    cp: int | None = None,
    ep: int | None = None,
    micro_batch: int | None = None,
    schedule: PathLike | None = None,
    virtual_stages: int | None = None,
    zero_stage: int | None = None,
    recompute: str | None = None,
    layers_per_stage: Sequence[int] | None = None,
    expert_tp: int | None = None,
    sequence_parallel: bool | None = None,
    cp_mode: str | None = None,
    shard_group: int | None = None,
    recompute_layers: int | None = None,
    dp: int | None = None,
    grad_accum: int | None = None,
    gpu_order: Sequence[str] | None = None,
    **options: Unpack[Options],
) -> LayoutPlan:
    """Predict the step time and memory of one layout. One that does not fit has `fits` false.

    `model` may also be a plan, or the path of a saved one; any keyword then changes it.
    `schedule` is a name, "auto", or the path of a CSV in the format of PyTorch's pipelines.
    `grad_accum` stands in for `global_batch` or `micro_batch`.

    >>> plan = simulate("llama-3.1-8b", gpu="h100", gpus=8, global_batch=32, seq_len=4096, tp=2)
    >>> plan.layout.dp, plan.fits, simulate(plan, tp=1, zero_stage=0).fits
    (4, True, False)
    """
    keywords = {name: value for name, value in (locals() | options).items() if value is not None}
    for name in ("model", "input_shape", "options"):
        keywords.pop(name, None)
    if isinstance(model, LayoutPlan):
        request = Request(model.job, GivenLayout(**dict(model.layout)), model.chosen)
    elif isinstance(model, str | os.PathLike) and str(saved_kind(model)).endswith("-plan"):
        from shardwright.plans.saved import read_plan

        request = Request.of(read_plan(model, "layout"))
    else:
        loaded = load_any_model(model, input_shape, has_seq_len=seq_len is not None)
        return price_call(loaded, keywords, lambda: Request.fresh(loaded).changed(keywords).price())
    if input_shape is not None:
        raise InputError("a plan fixes its model; leave out the input shape.")
    return request.changed(keywords).price()


def plan_from_saved(saved: "SavedPlan", **changes: Any) -> LayoutPlan:
    return Request.of(saved).changed(changes).price()


def simulate_despite_rules(model: AnyModel, *changes: Mapping[str, Any]) -> LayoutPlan:
    """Takes each set of keywords in turn, and prices even what the framework would refuse."""
    return reduce(Request.changed, changes, Request.fresh(model)).priced(Tier.ARITHMETIC)
