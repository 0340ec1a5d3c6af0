"""What the switches of a large run need of the model, the GPU, the layout and each other.

None depends on the batch. Those of one framework alone are in `launch_rules`.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from shardwright.job.job import Job
from shardwright.job.settings import Recipe
from shardwright.job.switches import OF_EXPERTS
from shardwright.job.tuning import members
from shardwright.models.graph import LayerGraph
from shardwright.planners.layouts.columns import NAMED_VALUES, Columns
from shardwright.planners.layouts.validity.rule import Rule, Tier

# The sizes that DeepEP's `Buffer.get_dispatch_config` knows. It takes 8 ranks for a node.
_DEEPEP_GROUPS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
_DEEPEP_NODE = 8
_WITHOUT_SWITCH = ("sm_86", "sm_89")
_OFFERED = (
    *("fp8_recipe", "fp8_param_gather", "fp8_attention", "recompute_modules"),
    *("cuda_graphs", *OF_EXPERTS),
)
_PAIRED_PASSES = [NAMED_VALUES["schedule"].index(name) for name in ("interleaved", "dualpipev")]


def needs(c: Columns, holds: Any, text: str, fix: str, shown: str = "") -> Rule:
    """A condition for a launch. `holds` may be one flag for all rows."""
    return Rule(np.zeros(len(c), np.bool_) | holds, text, shown, fix, Tier.LAUNCH)


def switch_rules(job: Job, c: Columns) -> Iterator[Rule]:
    recipe = job.recipe
    yield from _offer_rules(job, c)
    if recipe.tp_overlap:
        holds = (c.tp == 1) | (c.sequence_parallel == 1)
        text = "tp_overlap needs sequence_parallel"
        yield needs(c, holds, text, "Turn one on, or the other off")
    if recipe.precision == "fp8" and recipe.fp8_recipe == "mxfp8":
        holds = all(own.hardware.has_microscaling for own in job.by_gpu)
        yield needs(c, holds, "fp8_recipe mxfp8 needs data-centre Blackwell", "Use tensorwise")
    if recipe.precision == "fp8" and recipe.fp8_recipe == "blockwise":
        text = "fp8_recipe blockwise needs Hopper or later"
        yield needs(c, _generations(job) <= {9, 10, 12}, text, "Use tensorwise")
    if recipe.graphed and not recipe.packed:
        yield needs(c, False, "a CUDA graph needs the fixed shapes of packed batches", "Keep one")
    if recipe.fp8_attention:
        holds = recipe.precision in ("fp8", "fp4") and recipe.attention == "flash"
        text = "fp8_attention needs precision fp8 or fp4, flash attention, and Hopper or Blackwell"
        yield needs(c, holds and _generations(job) <= {9, 10}, text, "Leave it out")
    if job.chain.cuts("experts"):
        yield from _dispatcher_rules(job, c)
        yield from _expert_rules(job, c)


def overlap_schedule_rules(job: Job, c: Columns) -> Iterator[Rule]:
    if job.recipe.ep_overlap and job.chain.cuts("experts"):
        yield needs(
            c,
            (c.pp == 1) | np.isin(c.schedule, _PAIRED_PASSES),
            "in a pipeline, ep_overlap needs virtual stages, under interleaved or dualpipev",
            "Use one of those, or leave ep_overlap out",
            "schedule",
        )


def _offer_rules(job: Job, c: Columns) -> Iterator[Rule]:
    offers: Any = job.framework.rules.switches
    # PyTorch itself captures a layer graph in CUDA graphs, and no other switch applies to one.
    if offers is None or isinstance(job.model, LayerGraph):
        return
    for name in (name for name in _OFFERED if name in job.given):
        value = getattr(job.recipe, name)
        if not value or value == Recipe.model_fields[name].default or name in job.without_effect:
            continue
        used = members(value, " ") if isinstance(value, str) else {True}
        yield needs(
            c,
            used <= set(offers.get(name, ())),
            f"{job.framework.title} has no {name}" + f" {value}" * isinstance(value, str),
            "Leave it out, or use another framework",
        )


def _dispatcher_rules(job: Job, c: Columns) -> Iterator[Rule]:
    if (name := job.recipe.dispatcher) not in ("deepep", "hybridep"):
        return
    ranks, gpu, other = c.ep * c.expert_tp, job.hardware, "Use dispatcher alltoall"
    # Megatron Bridge checks for these generations. The kernels write to their peers over NVLink.
    holds = _generations(job) <= {8, 9, 10} and min(gpu.domain_size, gpu.gpus_per_node) >= 4
    holds = holds and not any(own.hardware.architecture in _WITHOUT_SWITCH for own in job.by_gpu)
    yield needs(c, holds, f"dispatcher {name} needs NVIDIA's data-centre GPUs, on NVLink", other)
    yield needs(c, c.ep > 1, f"dispatcher {name} needs ep above 1", other, "ep")
    if name == "hybridep":
        return
    yield needs(
        c,
        gpu.domain_size <= gpu.gpus_per_node,
        "DeepEP cannot use NVLink between nodes",
        "Use dispatcher hybridep",
    )
    in_nodes = (ranks <= min(gpu.domain_size, _DEEPEP_NODE)) | (gpu.domain_size == _DEEPEP_NODE)
    yield needs(
        c,
        reduce(np.logical_or, (ranks == size for size in _DEEPEP_GROUPS)) & in_nodes,
        "with DeepEP, ep × expert_tp must be 2, 4 or 8 or, on nodes of 8 GPUs, one of "
        + ", ".join(map(str, _DEEPEP_GROUPS[3:])),
        "Change ep or the dispatcher",
        "ep expert_tp",
    )
    text = "DeepEP cannot pad experts to a capacity, as routing drop does"
    yield needs(c, job.recipe.routing != "drop", text, other)


def _expert_rules(job: Job, c: Columns) -> Iterator[Rule]:
    recipe = job.recipe
    if recipe.ep_overlap:
        yield needs(c, c.ep > 1, "ep_overlap needs ep above 1", "Leave it out", "ep")
    if recipe.ep_overlap or recipe.shared_expert_overlap:
        text = "dispatcher allgather has no ep_overlap or shared_expert_overlap"
        yield needs(c, recipe.dispatcher != "allgather", text, "Use dispatcher alltoall")
    if recipe.fused_grouped_mlp:
        scaled = recipe.precision == "fp4" or recipe.fp8_recipe == "mxfp8"
        text = "fused_grouped_mlp needs grouped_gemm, and mxfp8 or fp4 on data-centre Blackwell"
        holds = recipe.grouped_gemm and scaled and _generations(job) == {10}
        yield needs(c, holds, text, "Leave it out")
        text = "fused_grouped_mlp cannot split an expert"
        yield needs(c, c.expert_tp == 1, text, "Use expert_tp 1", "expert_tp")


def _generations(job: Job) -> set[int]:
    """CUDA's major compute capabilities, and 0 for AMD. A GPU that gives none is not doubted."""
    names = filter(None, (own.hardware.architecture for own in job.by_gpu))
    return {int(name[3:]) // 10 if name.startswith("sm_") else 0 for name in names}
