"""What would make a job fit. Each change is checked by a search."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from shardwright.errors import InputError
from shardwright.files.display import format_seconds
from shardwright.hardware import GPUS, load_hardware
from shardwright.hardware.spec import MAX_GPUS
from shardwright.job.framework import ADAPTER_FRAMEWORK
from shardwright.job.job import Job
from shardwright.models.graph import LayerGraph
from shardwright.planners.layouts.listing.space import Axes
from shardwright.planners.layouts.prediction import LayoutPlan
from shardwright.planners.layouts.search import best_or_none, best_subset, open_job
from shardwright.planners.layouts.search_text import on_host
from shardwright.planners.layouts.searching.recipes import FRAMEWORK_LISTS, Choices

_MOST_GPUS_NAMED = 4
_MOST_DOUBLINGS = 12

_OTHER_FRAMEWORKS = ("transformers", "transformers-deepspeed")
"""Between them, they shard and offload in every way that is priced."""
_PURE_BF16 = {"weight_precision": "bf16"}
_EIGHT_BIT = {"optimizer": "adam_8bit"}


def advice(nearest: LayoutPlan, axes: Axes, choices: Choices) -> str:
    """The lines that follow the nearest miss."""
    job = open_job(nearest, choices)
    fixes = [*_limits(job, axes, choices, nearest), *_recipes(job, axes, choices)]
    fixes += other_hardware(job, axes, choices, nearest)
    if not fixes:
        return "\nUse a shorter sequence."
    return "\nIt would fit with:" + "".join(f"\n  - {fix}" for fix in fixes)


def _limits(job: Job, axes: Axes, choices: Choices, nearest: LayoutPlan) -> Iterator[str]:
    if nearest.is_short_of_host_memory:
        needed_gib = math.ceil(nearest.host_memory_gib / (1 - job.recipe.headroom))
        if best := best_or_none(job.changed(host_memory_gib=needed_gib), axes, choices):
            yield f"more host memory, --host-memory-gib {needed_gib}: {_with_time(best)}"
    elif nearest.fits:
        capacity_gib = nearest.fullest_gpu()[0].hardware.memory_gib
        yield f"a headroom of {int(100 * nearest.free_memory_gib / capacity_gib) / 100:g}"

    free = axes.replace(**dict.fromkeys(axes.pins))
    if axes.pins and (best := best_or_none(job, free, choices)):
        yield f"no limit on {', '.join(axes.pins)}: {best.caption}"

    if pinned := [name for name in FRAMEWORK_LISTS if name in (*job.given, *dict(choices))]:
        others = tuple(each for each in choices if each[0] not in pinned)
        if best := best_or_none(job.changed(**dict.fromkeys(pinned)), axes, others):
            yield f"no limit on {', '.join(pinned)}: {_with_time(best)}"


def _recipes(job: Job, axes: Axes, choices: Choices) -> Iterator[str]:
    """Least change first. One that adds to a change that fits is not tried."""

    def fix(words: str, changes: Mapping[str, Any], *frameworks: str | None) -> str | None:
        others = tuple(each for each in choices if each[0] not in changes)
        for framework in frameworks:
            flags = {"framework": framework, **changes} if framework else changes
            try:
                best = best_or_none(job.changed(**flags), axes, others)
            except InputError:
                continue
            if best:
                typed = " ".join(f"--{n.replace('_', '-')} {value}" for n, value in flags.items())
                return f"{words}, {typed}: {_with_time(best)}"
        return None

    recipe, own = job.recipe, job.framework
    if recipe.forward_only or isinstance(job.model, LayerGraph):
        return
    others = [name for name in _OTHER_FRAMEWORKS if name != own.name]
    because = "" if job.framework_named else f" (the default, {own.name}, decided this)"
    kept = _PURE_BF16 if (recipe.method, recipe.weight_precision) == ("full", "bf16") else {}
    yield from filter(None, [fix(f"another framework{because}", kept, *others)])

    # Trainer is what most people run these changes with.
    moves = not job.framework_named and own.name != ADAPTER_FRAMEWORK
    where = (ADAPTER_FRAMEWORK, None) if moves else (None,)
    smaller = []
    if recipe.method == "full" and recipe.weight_precision == "fp32" and recipe.precision != "fp32":
        smaller.append(("pure bf16", _PURE_BF16))
    if recipe.optimizer in ("adam", "adam_bf16"):
        smaller.append(("an 8-bit optimizer", _EIGHT_BIT))
    found = [line for words, changes in smaller if (line := fix(words, changes, *where))]
    if len(smaller) == 2 and not found:
        found += filter(
            None, [fix("pure bf16 and an 8-bit optimizer", _PURE_BF16 | _EIGHT_BIT, *where)]
        )
    yield from found

    adapters = {"full": ("LoRA", "QLoRA"), "lora": ("QLoRA",), "qlora": ()}[recipe.method]
    for name in adapters:
        changes = {"method": name.lower()}
        if "weight_precision" in (*job.given, *dict(choices)):
            changes["weight_precision"] = "nf4" if name == "QLoRA" else "bf16"
        if line := fix(name, changes, None):
            yield line
            break


def other_hardware(job: Job, axes: Axes, choices: Choices, nearest: LayoutPlan) -> Iterator[str]:
    if best := best_subset(job, axes, choices):
        yield f"only {best.job.cluster_title}: {_with_time(best)}"

    for doubling in range(1, min(_MOST_DOUBLINGS, (MAX_GPUS // axes.gpus).bit_length() - 1) + 1):
        more = axes.replace(gpus=axes.gpus << doubling)
        pools = job.mix and {gpu: size << doubling for gpu, size in job.mix.pools}
        if best := best_or_none(job.changed(gpu=pools) if pools else job, more, choices):
            cluster = best.job.cluster_title if pools else f"{best.gpus:,} GPUs"
            yield f"{cluster}: {_with_time(best)}"
            break

    if job.is_mixed or nearest.is_short_of_host_memory:
        return
    needed_gib = (job.hardware.memory_gib - nearest.free_memory_gib) / (1 - job.recipe.headroom)
    if roomy := _roomy_gpus(nearest.job, needed_gib):
        named, others = ", ".join(roomy[:_MOST_GPUS_NAMED]), len(roomy) - _MOST_GPUS_NAMED
        rest = f" and {others} more" if others > 0 else ""
        yield f"a GPU with {needed_gib:.0f} GiB or more: {named}{rest}"


def _with_time(plan: LayoutPlan) -> str:
    return f"{plan.caption}, {format_seconds(plan.step_time_s)} a step{on_host(plan)}"


def _roomy_gpus(job: Job, needed_gib: float) -> list[str]:
    """Those that can run the recipe. Smallest first, but another maker's and slower ones last."""
    recipe, own = job.recipe, job.hardware
    roomy = sorted(
        (gpu.is_amd != own.is_amd, gpu.bf16_tflops < own.bf16_tflops, gpu.memory_gib, gpu.name)
        for gpu in map(load_hardware, GPUS.names())
        if gpu.memory_gib >= needed_gib and not gpu.refusal(recipe.precision, recipe.attention)
    )
    return [name for *_, name in roomy]
