"""Layout plans as rows of a table, alike for a search and for a sweep."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from shardwright.files.frames import Fields, arrow_schema
from shardwright.planners.layouts.prediction import LayoutPlan

if TYPE_CHECKING:
    import pyarrow as pa

Row: TypeAlias = dict[str, Any]

PREDICTED: Fields = {
    **dict.fromkeys(("step_time_s", "tokens_per_s_per_gpu", "mfu", "tflops_per_gpu"), float),
    **dict.fromkeys(("peak_memory_gib", "free_memory_gib", "days", "cost"), float),
    "tight": bool,
    "verdict": str,
    "parameters": int,
}
_LAYOUT: Fields = {
    **dict.fromkeys(("dp", "tp", "pp", "cp", "ep", "expert_tp", "micro_batch"), int),
    "schedule": str,
    "virtual_stages": int,
    "zero_stage": int,
    "shard_group": int,
    "recompute": str,
    "recompute_layers": int,
    "sequence_parallel": bool,
    "cp_mode": str,
}
OF_A_PLAN: Fields = {
    **PREDICTED,
    **_LAYOUT,
    "layers_per_stage": str,
    "chosen_global_batch": int,
    "chosen_recipe": str,
    "gpu_order": str,
}
_OF_A_RANKING: Fields = {
    "rank": int,
    **dict.fromkeys(("label", "model", "method", "gpu"), str),
    **dict.fromkeys(("gpus", "seq_len"), int),
    **OF_A_PLAN,
    "ties_with_winner": bool,
}


def plan_row(plan: LayoutPlan) -> Row:
    split = " ".join(map(str, plan.layout.layers_per_stage))
    chosen: Row = {"layers_per_stage": split, "chosen_global_batch": plan.global_batch}
    chosen["chosen_recipe"] = " ".join(f"{n}={v}" for n, v in plan.chosen_recipe.items())
    chosen["gpu_order"] = plan.layout.gpu_order_label or None
    return attributes(plan, PREDICTED) | attributes(plan.layout, _LAYOUT) | chosen


def ranked_rows(plans: Sequence[LayoutPlan]) -> "pa.Table":
    import pyarrow as pa

    rows = [
        {"rank": rank, "label": plan.caption}
        | {"model": plan.job.model.name, "method": plan.job.recipe.method, "gpu": plan.job.gpu.name}
        | attributes(plan, ("gpus", "seq_len", "ties_with_winner"))
        | plan_row(plan)
        for rank, plan in enumerate(plans, start=1)
    ]
    return pa.Table.from_pylist(rows, arrow_schema(_OF_A_RANKING))


def attributes(source: object, names: Iterable[str]) -> Row:
    return {name: getattr(source, name) for name in names}
