"""What offload, recompute by layers and the optimizer in backward cannot be combined with."""

from collections.abc import Iterator

import numpy as np

from shardwright.costs.offload import least_zero_stage, offload_refusals, offloaded_shares
from shardwright.costs.widths import casts_shards
from shardwright.job.job import Job
from shardwright.models.model import Model
from shardwright.planners.layouts.columns import FULL_RECOMPUTE, NO_RECOMPUTE, Columns
from shardwright.planners.layouts.validity.rule import Rule, Tier
from shardwright.planners.layouts.validity.switch_rules import needs


def recompute_rules(job: Job, c: Columns) -> Iterator[Rule]:
    if (unused := c.recompute_layers <= 0).all():
        return
    yield Rule(
        unused | (c.recompute == FULL_RECOMPUTE),
        "recompute_layers recomputes some blocks in full, and nothing of the others",
        "recompute",
        "Leave out one of them",
    )
    yield Rule(
        c.recompute_layers <= job.chain.layers,
        f"the model has {job.chain.layers} layers",
        "recompute_layers",
        "Lower it, or use recompute full",
    )
    yield Rule(
        unused | isinstance(job.chain, Model),
        "a layer graph's blocks are all recomputed, or none is",
        "recompute_layers",
        "Use recompute full",
    )
    yield Rule(
        unused | (not any(offloaded_shares(job))),
        "recompute_layers is not priced with activations on the host",
        "recompute_layers",
        "Leave out one of them",
    )
    yield Rule(
        unused | job.framework.rules.recompute_layers,
        f"{job.framework.title} recomputes every block or none",
        "recompute_layers",
        "Use recompute full, or another framework",
        Tier.FEATURE,
    )


def _offload_layers_rules(job: Job, c: Columns) -> Iterator[Rule]:
    yield Rule(
        np.full(len(c), "activations" not in job.recipe.offloads and not job.is_mixed),
        "offload_layers is not priced with offload activations, or on a mixed cluster",
        "",
        "Leave it out",
    )
    yield Rule(c.pp == 1, "offload_layers is not priced in a pipeline", "pp", "Use pp 1")
    recipe, title, layers = job.recipe, job.framework.title, job.chain.layers
    yield Rule(
        np.full(len(c), job.framework.rules.offload_layers),
        f"{title} has no offload_layers",
        "",
        "Leave it out, or use framework megatron",
        Tier.FEATURE,
    )
    text = (
        f"offload_layers is {recipe.offload_layers}, but must be below the model's {layers} layers"
    )
    yield needs(c, recipe.offload_layers < layers, text, "Lower it")
    plain = (c.recompute == NO_RECOMPUTE) & (not recipe.recomputed_modules)
    yield needs(c, plain, f"{title} has no offload_layers with recompute", "Keep one")
    text = "offload_layers allows no CUDA graph but full_iteration"
    yield needs(c, not recipe.graphed or "full_iteration" in recipe.graphed, text, "Keep one")


def offload_rules(job: Job, c: Columns) -> Iterator[Rule]:
    yield from recompute_rules(job, c)
    if job.recipe.offload_layers:
        yield from _offload_layers_rules(job, c)
    if job.recipe.optimizer_in_backward:
        yield from _in_backward_rules(job, c)
    if not (offloads := job.recipe.offloads):
        return
    rules, title, least = job.framework.rules, job.framework.title, least_zero_stage(job)
    named = f"offload {job.recipe.offload}"
    yield Rule(
        np.full(len(c), not job.is_mixed),
        f"{named} is not priced on a mixed cluster",
        "",
        "Name one kind of GPU, or leave offload out",
    )
    yield Rule(
        c.zero_stage >= least,
        f"{named} needs zero_stage {least}" + " or more" * (least < 3),
        "zero_stage",
        f"Use zero_stage {least}",
    )
    yield Rule(
        (c.pp == 1) | offloads.isdisjoint({"weights", "activations"}),
        f"{named} is not priced in a pipeline",
        "pp",
        "Use pp 1",
    )
    for refusal in offload_refusals(job):
        if refusal.alone_too:
            yield Rule(np.full(len(c), False), refusal.rule, "", refusal.fix, Tier.FEATURE)
        else:
            yield Rule(c.gpus == 1, refusal.rule, "gpus", refusal.fix, Tier.FRAMEWORK)
    if "activations" in offloads and rules.offload_needs_recompute:
        yield Rule(
            c.recompute == FULL_RECOMPUTE,
            f"{title} offloads activations only with recompute full",
            "recompute",
            "Use recompute full",
            Tier.FRAMEWORK,
        )


def _in_backward_rules(job: Job, c: Columns) -> Iterator[Rule]:
    yield Rule(
        (c.pp == 1) & casts_shards(job) & (not job.recipe.keep_gradients),
        "optimizer_in_backward cannot free gradients that lie in a flat buffer or are kept",
        "",
        "Use framework torchtune, with no pp and no keep_gradients",
    )
    yield Rule(
        np.full(len(c), job.framework.rules.optimizer_in_backward),
        f"{job.framework.title} has no optimizer_in_backward",
        "",
        "Leave it out, or use framework torchtune",
        Tier.FEATURE,
    )


def accumulation_rules(job: Job, c: Columns) -> Iterator[Rule]:
    if not job.recipe.optimizer_in_backward:
        return
    yield Rule(
        c.micro_batches == 1,
        "optimizer_in_backward frees each gradient at once, so a step has one micro-batch",
        "micro_batches",
        lambda row: (
            f"Use micro_batch {row['global_batch'] // row['dp']}, or a smaller global batch"
        ),
    )
