"""The changes of one setting that are worth pricing on a plan."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from shardwright.checking.pricing import FOLLOWERS
from shardwright.errors import InputError
from shardwright.job import idle
from shardwright.job.schedules import suits
from shardwright.planners.layouts.columns import divisors
from shardwright.planners.layouts.listing.space import useful_recompute
from shardwright.planners.layouts.prediction import LayoutPlan
from shardwright.planners.layouts.searching.recipes import FRAMEWORK_LISTS
from shardwright.planners.layouts.searching.relief import graph_scopes
from shardwright.planners.layouts.searching.switch_sets import fast_dispatchers

Change: TypeAlias = dict[str, Any]
"""Keywords of `simulate`. The first is the setting, and any others have to move with it."""

_FASTER = {
    **dict.fromkeys(("dp_overlap", "param_gather_overlap", "pp_overlap", "tp_overlap"), True),
    **dict.fromkeys(("compiled", "grouped_gemm", "fused_optimizer", "expandable_segments"), True),
    **dict.fromkeys(("unfused_accumulation", "upcast_frozen", "no_sync"), False),
}
"""A search takes these as given, and a launch often lacks them."""
_OF_EXPERTS = ("fused_grouped_mlp", "shared_expert_overlap", "ep_overlap")
_MODULES = ("moe_act", "layernorm", "mla_up_proj", "mlp", "moe")


def setting_of(change: Change) -> str:
    name = next(iter(change))
    return "recompute" if name == "recompute_layers" else name


def layout_changes(plan: LayoutPlan, *, is_short: bool) -> Iterator[Change]:
    """`is_short` is of memory. Only then can more recompute help."""
    job, layout, rules = plan.job, plan.layout, plan.framework.rules
    own_batch = plan.global_batch // layout.dp
    for size in _near(layout.micro_batch, divisors(own_batch), reach=3):
        if size < layout.micro_batch or not is_short:
            yield {"micro_batch": size}
        if size < layout.micro_batch and is_short and job.recipe.no_sync:
            yield {"micro_batch": size, "no_sync": False}
    yield from _recompute_changes(plan) if is_short or layout.recompute != "none" else ()
    yield from ({"zero_stage": stage} for stage in rules.zero_stages if stage != layout.zero_stage)
    if rules.hybrid_sharding and layout.zero_stage:
        ranks = layout.dp * layout.cp
        in_node = max(job.hardware.gpus_per_node // layout.tp, 1)
        for group in sorted({min(in_node, ranks), ranks} - {layout.shard_group or ranks}):
            yield {"shard_group": group}
    if layout.tp > 1 and not layout.sequence_parallel:
        yield {"sequence_parallel": True}
    if layout.expert_tp > 1:
        yield {"expert_tp": 1}
    yield from _degree_changes(plan)
    yield from _pipeline_changes(plan) if layout.pp > 1 else ()


def _recompute_changes(plan: LayoutPlan) -> Iterator[Change]:
    layout = plan.layout
    for mode in useful_recompute(plan.job):
        if mode != layout.recompute or layout.recompute_layers:
            yield {"recompute": mode}
    if plan.framework.rules.recompute_layers and not plan.job.tower_layers:
        most = max(layout.layers_per_stage)
        for count in sorted({most * quarters // 4 for quarters in (1, 2, 3)} - {0}):
            yield {"recompute_layers": count}


def _degree_changes(plan: LayoutPlan) -> Iterator[Change]:
    layout, rules = plan.layout, plan.framework.rules
    for axis in rules.parallelism:
        degree = getattr(layout, axis)
        wholes = plan.job.chain.cuts("experts")[:1] if axis == "ep" else [degree * layout.dp]
        for value in _near(degree, (each for whole in wholes for each in divisors(whole)), reach=2):
            change: Change = {axis: value}
            if axis == "tp" and degree == 1 and rules.sequence_parallel:
                change["sequence_parallel"] = True
            yield change


def _pipeline_changes(plan: LayoutPlan) -> Iterator[Change]:
    layout, layers = plan.layout, plan.job.chain.layers
    for depth in _near(layout.virtual_stages, divisors(max(layers // layout.pp, 1)), reach=2):
        yield {"virtual_stages": depth}
    for schedule in plan.framework.rules.schedules:
        if schedule != layout.schedule and suits(schedule, layout.virtual_stages):
            yield {"schedule": schedule}
    if plan.framework.rules.uneven_stages and not plan.job.tower_layers:
        balanced = plan.balanced_split(plan.job)
        yield from [{"layers_per_stage": balanced}] * (balanced != layout.layers_per_stage)


def _near(value: int, allowed: Iterable[int], reach: int) -> list[int]:
    """
    >>> _near(4, [1, 2, 4, 8, 16, 32], reach=2)
    [1, 2, 8, 16]
    """
    values = sorted(allowed)
    return [v for v in values if v < value][-reach:] + [v for v in values if v > value][:reach]


def recipe_changes(plan: LayoutPlan) -> Iterator[Change]:
    """Those that leave what is learned as it is."""
    recipe, rules = plan.job.recipe, plan.framework.rules
    offers: Mapping[Any, Any] = rules.switches or {}
    tried: list[tuple[str, Any]] = list(_FASTER.items())
    if recipe.precision != "fp32":  # which no flash kernel takes
        tried.append(("attention", "flash"))
    if not (recipe.dp_overlap or recipe.param_gather_overlap) and plan.layout.zero_stage:
        yield {"dp_overlap": True, "param_gather_overlap": True}
    tried += [(name, v) for name, key in FRAMEWORK_LISTS.items() for v in getattr(rules, key)]
    if plan.framework.behaviour.transformer_engine:
        tried += [("cross_entropy", "native"), ("cross_entropy", "te")]
    tried += [(name, True) for name in _OF_EXPERTS if name in offers]
    if plan.layout.ep > 1 and "dispatcher" in offers:
        tried += [("dispatcher", "alltoall"), ("dispatcher", fast_dispatchers(plan.job)[0])]
    if "cuda_graphs" in offers and recipe.packed:
        tried += [("cuda_graphs", "none"), ("cuda_graphs", graph_scopes(plan.job)[0])]
    if plan.layout.recompute != "full":
        modules = (m for m in _MODULES if m in offers.get("recompute_modules", ()))
        now = recipe.recomputed_modules
        tried += [("recompute_modules", " ".join(sorted(now ^ {m})) or "none") for m in modules]
    yield from _with_followers(plan, tried)


def learning_changes(plan: LayoutPlan, *, is_short: bool) -> Iterator[Change]:
    """Those that alter what is learned."""
    recipe = plan.job.recipe
    tried: list[tuple[str, Any]] = []
    if recipe.precision == "fp32":
        # Transformer Engine then takes a fused kernel by itself.
        fuses = plan.framework.behaviour.transformer_engine
        kernel = next(_with_followers(plan, [("attention", "flash")] * fuses), {})
        yield from (own | kernel for own in _with_followers(plan, [("precision", "bf16")]))
    elif recipe.method == "full":
        tried += [("gradient_precision", "bf16"), ("weight_precision", "bf16")]
    if recipe.precision == "bf16":
        tried.append(("precision", "fp8"))
    if recipe.optimizer == "adam":
        tried.append(("optimizer", "adam_bf16"))
    if recipe.optimizer in ("adam", "adam_bf16"):
        tried.append(("optimizer", "adam_8bit"))
    yield from _with_followers(plan, tried)
    methods = {"full": ("lora", "qlora"), "lora": ("qlora",)}.get(recipe.method, ())
    methods *= plan.framework.rules.launcher not in ("megatron", "torchtitan")  # no adapters
    for change in _with_followers(plan, [("method", name) for name in methods]):
        yield change
        # Some tools cast adapters to bf16 unasked, and Adam's state follows them.
        state = {"optimizer": "adam_bf16"} if recipe.optimizer == "adam" else {}
        yield change | {"gradient_precision": "bf16", **state}
    yield {"global_batch": 2 * plan.global_batch}
    if is_short and plan.seq_len:
        yield from ({"seq_len": plan.seq_len // by} for by in (2, 4) if plan.seq_len % by == 0)


def narrowing_stages(plan: LayoutPlan) -> set[int]:
    """The ZeRO stages that would reduce in 16 bits the gradients that this plan reduces in fp32."""
    recipe, first = plan.job.recipe, plan.framework.behaviour.sends_16_bits_from
    is_mixed = recipe.gradient_precision == "fp32" and recipe.precision != "fp32"
    if first is None or plan.layout.zero_stage >= first or not is_mixed:
        return set()
    return {stage for stage in plan.framework.rules.zero_stages if stage >= first}


def _with_followers(plan: LayoutPlan, tried: Iterable[tuple[str, Any]]) -> Iterator[Change]:
    job = plan.job
    without_effect = (*job.without_effect, *idle.in_layout(plan.layout, job.recipe))
    for name, value in tried:
        if getattr(job.recipe, name) == value or name in without_effect:
            continue
        followers = [each for each in FOLLOWERS.get(name, ()) if each in job.given]
        try:
            after = job.changed(**dict.fromkeys(followers), **{name: value}).recipe
        except InputError:
            continue
        moved = (each for each in followers if getattr(after, each) != getattr(job.recipe, each))
        yield {name: value} | {each: getattr(after, each) for each in moved}
