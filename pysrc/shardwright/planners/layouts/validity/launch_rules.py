"""The argument checks of the frameworks that have an export. Search and export share them."""

from collections.abc import Iterator

from shardwright.frameworks.deepspeed.needs import (
    WIDE_GRADIENTS,
    has_bf16_master,
    has_wide_gradients,
)
from shardwright.frameworks.megatron.needs import (
    EXPERIMENTAL_FSDP,
    has_dropout,
    recipe_refusals,
)
from shardwright.job.framework import RECOMPUTE
from shardwright.job.implied import is_second_fsdp
from shardwright.job.job import Job
from shardwright.planners.layouts.columns import Columns
from shardwright.planners.layouts.validity.rule import Rule, Tier
from shardwright.planners.layouts.validity.switch_rules import needs


def launch_rules(job: Job, c: Columns) -> Iterator[Rule]:
    """None depends on the batch or the schedule."""
    by_launcher = {"megatron": _megatron, "torchtitan": _torchtitan, "deepspeed": _deepspeed}
    if launcher := job.framework.rules.launcher:
        yield from by_launcher[launcher](job, c)


def launch_schedule_rules(job: Job, c: Columns) -> Iterator[Rule]:
    is_turned_off = "pp_overlap" in job.given and not job.recipe.pp_overlap
    if job.framework.rules.launcher == "megatron" and is_turned_off:
        text = "without pp_overlap, Megatron-LM's virtual stages need pp above 2"
        holds = (c.virtual_stages == 1) | (c.pp > 2)
        yield needs(c, holds, text, "Raise pp, or turn pp_overlap on", "pp virtual_stages")


def _megatron(job: Job, c: Columns) -> Iterator[Rule]:
    for text, fix in recipe_refusals(job):
        yield needs(c, False, f"in Megatron-LM, {text}", fix)
    yield from _megatron_sharding(job, c)
    yield from _megatron_recompute(job, c)


def _megatron_sharding(job: Job, c: Columns) -> Iterator[Rule]:
    recipe, lower = job.recipe, "Use zero_stage 1"
    second = is_second_fsdp(recipe, c.zero_stage, c.pp)
    if recipe.optimizer == "muon":
        yield needs(c, ~second | (c.tp == 1), "with muon, zero_stage 2 and 3 need tp 1", lower)
    if recipe.precision in ("fp16", "fp8", "fp4"):
        yield needs(
            c,
            ~second | (recipe.precision == "fp8" and recipe.fp8_recipe == "mxfp8"),
            f"with pp or muon, zero_stage 2 and 3 have no precision {recipe.precision}"
            + " other than mxfp8" * (recipe.precision == "fp8"),
            lower,
        )
    if recipe.optimizer in ("adam_bf16", "adam_8bit"):
        text = f"optimizer {recipe.optimizer} needs zero_stage 1 or above"
        yield needs(c, (c.zero_stage > 0) | (c.data_group == 1), text, lower)
    if "optimizer" in recipe.offloads:
        yield needs(c, c.zero_stage < 2, "offload optimizer needs zero_stage 1", lower)
    if recipe.ep_overlap and job.chain.cuts("experts"):
        text = "in a pipeline, Megatron FSDP has no ep_overlap"
        yield needs(c, (c.pp == 1) | (c.zero_stage < 2), text, lower, "pp zero_stage")
        if recipe.graphed - {"full_iteration"}:
            text = "with ep_overlap, Megatron FSDP's only CUDA graph is full_iteration"
            yield needs(c, c.zero_stage < 2, text, lower, "zero_stage")
    fix = "Pin zero_stage, or set experimental, to search it"
    yield Rule(~second, EXPERIMENTAL_FSDP, "zero_stage", fix, Tier.EXPERIMENTAL)


def _megatron_recompute(job: Job, c: Columns) -> Iterator[Rule]:
    recipe, whole = job.recipe, c.recompute == RECOMPUTE.index("full")
    if recipe.recomputed_modules:
        text = "Megatron-LM recomputes either whole layers or recompute_modules"
        yield needs(c, ~whole, text, "Keep one", "recompute")
    if recipe.graphed - {"full_iteration"}:
        text = "with recompute full, Megatron-LM's only CUDA graph is full_iteration"
        yield needs(c, ~whole, text, "Use that, or no cuda_graphs")
    if not recipe.graphed and not recipe.ep_overlap:
        return
    if recipe.graphed & {"attn", "layers", "full_iteration"} and has_dropout(job):
        text = "Megatron-LM cannot recompute dropout inside a CUDA graph"
        holds = (c.recompute != RECOMPUTE.index("selective")) & (not recipe.recomputed_modules)
        yield needs(c, holds, text, "Set dropout 0, or leave cuda_graphs out")
    if recipe.ep_overlap and job.chain.cuts("experts"):
        replays = not (recipe.graphed or has_dropout(job) or recipe.fp8_recipe == "delayed")
        yield needs(
            c,
            ~whole | (replays and recipe.mtp_layers < 2),
            "with recompute full, ep_overlap allows no CUDA graphs, dropout, delayed scaling or "
            "second mtp layer",
            "Use recompute_modules instead",
        )


def _torchtitan(job: Job, c: Columns) -> Iterator[Rule]:
    recipe = job.recipe
    if recipe.graphed and job.chain.cuts("experts"):
        yield needs(
            c,
            (c.ep == 1) | (recipe.dispatcher == "hybridep" and recipe.routing == "forced"),
            "with ep, torchtitan's CUDA graphs drop tokens unless dispatcher is hybridep and "
            "routing is forced",
            "Leave cuda_graphs out",
        )
    if recipe.dispatcher == "deepep" and recipe.precision != "bf16" and job.chain.cuts("experts"):
        text = f"torchtitan's DeepEP cannot pad the experts for precision {recipe.precision}"
        yield needs(c, False, text, "Use dispatcher hybridep or alltoall")
    if recipe.mtp_layers:
        yield needs(c, c.pp == 1, "torchtitan has no mtp_layers in a pipeline", "Use pp 1", "pp")


def _deepspeed(job: Job, c: Columns) -> Iterator[Rule]:
    # A rank with nobody to share with is given stage 1, which then changes nothing.
    has_zero = (c.zero_stage > 0) | (c.data_group == 1)
    if has_wide_gradients(job, zero_stage=0):
        yield needs(c, has_zero, WIDE_GRADIENTS, "Raise it, or use bf16")
    if has_bf16_master(job.recipe):
        text = "weight_precision bf16 needs zero_stage 1 or above"
        yield needs(c, has_zero, text, "Raise it, or use weight_precision fp32")
