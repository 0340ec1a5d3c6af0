"""Which layouts are valid. One list serves the search, `simulate` and every explanation."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from shardwright.job.framework import RECOMPUTE
from shardwright.job.job import Job
from shardwright.kernels.arrays import Flags
from shardwright.kernels.pipeline import MAX_CHUNKS, MAX_PASSES
from shardwright.models.graph.folding import FoldedGraph
from shardwright.planners.layouts.columns import AUTO, NAMED_VALUES, Columns, divisors
from shardwright.planners.layouts.validity.gpu_orders import cluster_rules
from shardwright.planners.layouts.validity.launch_rules import launch_rules, launch_schedule_rules
from shardwright.planners.layouts.validity.offload_rules import accumulation_rules, offload_rules
from shardwright.planners.layouts.validity.order import Order
from shardwright.planners.layouts.validity.rule import Row, Rule, Tier
from shardwright.planners.layouts.validity.schedule_rules import order_rules, shape_rules
from shardwright.planners.layouts.validity.switch_rules import overlap_schedule_rules, switch_rules


def strictest_tier(job: Job) -> Tier:
    return Tier.FEATURE if job.framework_named else Tier.FRAMEWORK


def all_rules(
    job: Job, c: Columns, *, split_given: Any = False, order: Order | None = None
) -> Iterator[Rule]:
    yield from grid_rules(job, c)
    yield from expert_rules(job, c)
    yield from batch_rules(c)
    yield from accumulation_rules(job, c)
    yield from mode_rules(job, c)
    yield from schedule_rules(job, c, split_given=split_given, order=order)


def grid_rules(job: Job, c: Columns) -> Iterator[Rule]:
    model, rules, title = job.chain, job.framework.rules, job.framework.title
    if isinstance(model, FoldedGraph):
        yield Rule(
            c.tp * c.pp * c.cp == 1,
            "a layer graph is split by data parallelism alone",
            "tp pp cp",
            "Leave them at 1, or give a transformer by name",
        )
    if model.cuts("captured"):
        yield Rule(c.cp == 1, "a captured model has no rule for context parallelism", "cp", "Use 1")
    if model.cuts("no_tp_plan"):
        text = "this model was captured, and its config declares no base_model_tp_plan"
        yield Rule(c.tp == 1, text, "tp", "Use tp 1")
    for heads in model.cuts("heads"):
        yield Rule(
            heads % c.tp == 0,
            f"tp must divide the model's {heads} attention heads",
            "tp",
            _with_divisors("Use tp", heads),
        )
    for groups in model.cuts("head_groups"):
        yield Rule(
            groups % c.tp == 0,
            f"tp must divide the {groups} groups that the model's heads form",
            "tp",
            _with_divisors("Use tp", groups),
        )
    for heads in model.cuts("scan_heads"):
        yield Rule(
            heads % (c.tp * c.cp) == 0,
            f"tp × cp must divide the {heads} heads of a linear-attention or Mamba layer",
            "tp cp",
            _with_divisors("Make their product", heads),
        )
    yield Rule(
        c.dp * c.tp * c.pp * c.cp == c.gpus,
        "tp × pp × cp must divide the number of GPUs",
        "tp pp cp gpus",
        lambda row: (
            "Change a degree, or use "
            f"{_nearest_multiples(row['gpus'], row['tp'] * row['pp'] * row['cp'])} GPUs"
        ),
    )
    yield from cluster_rules(job, c)
    for axis in ("tp", "pp", "cp"):
        yield _supported_axis(job, c, axis)
    for kv_heads in model.cuts("kv_heads"):
        yield Rule(
            (kv_heads % c.tp == 0) | (rules.replicated_kv_heads & (c.tp % kv_heads == 0)),
            f"in {title}, tp must divide the {kv_heads} key-value heads"
            + " or be a multiple of them" * rules.replicated_kv_heads,
            "tp",
            _with_divisors("Use tp", kv_heads),
            Tier.FRAMEWORK,
        )
    for width in model.cuts("width"):
        yield Rule(
            width % c.tp == 0,
            f"tp must divide the MLP's width of {width}",
            "tp",
            _with_divisors("Use tp", width, *model.cuts("heads")),
            Tier.FRAMEWORK,
        )
    yield Rule(
        (c.cp == 1) | (c.seq_len % (2 * c.cp) == 0),
        "2 × cp must divide the sequence length, so that each rank gets an early and a late part",
        "cp seq_len",
        "Change cp or pad the sequences",
        Tier.FRAMEWORK,
    )
    yield Rule(
        (c.cp == 1) | (job.recipe.attention == "flash"),
        "context parallelism needs flash attention",
        "cp",
        "Use cp 1 or attention flash",
        Tier.FRAMEWORK,
    )
    yield Rule(
        (c.pp == 1) | rules.pipelined_tied_embeddings | (not model.tied_embeddings),
        f"{title} cannot pipeline a model with tied embeddings",
        "pp",
        "Use pp 1",
        Tier.FRAMEWORK,
    )


def expert_rules(job: Job, c: Columns) -> Iterator[Rule]:
    model, rules = job.chain, job.framework.rules
    if not (experts := _common_divisor(model.cuts("experts"))):
        yield Rule(
            (c.ep == 1) & (c.expert_tp <= 1),
            "expert parallelism needs a model with experts",
            "ep expert_tp",
            "Leave both at 1",
        )
        return
    yield Rule(
        experts % c.ep == 0,
        f"ep must divide the model's {experts} experts",
        "ep",
        _with_divisors("Use ep", experts),
    )
    yield Rule(
        c.expert_data_group * c.expert_tp * c.ep * c.pp == c.gpus,
        "expert_tp × ep × pp must divide the number of GPUs",
        "expert_tp ep pp gpus",
        "Lower one of them",
    )
    yield _supported_axis(job, c, "ep")
    width, biased = _common_divisor(model.cuts("expert_width")), model.cuts("expert_bias")
    yield Rule(
        width % c.expert_tp == 0,
        f"expert_tp must divide an expert's width of {width}",
        "expert_tp",
        "Use expert_tp 1",
        Tier.FRAMEWORK,
    )
    title = job.framework.title
    yield Rule(
        (c.expert_tp == 1) | (rules.expert_tp and (rules.expert_tp_with_bias or not biased)),
        f"{title} cannot split an expert" + " that has biases" * rules.expert_tp,
        "expert_tp",
        "Use expert_tp 1",
        Tier.FRAMEWORK,
    )
    yield Rule(
        (c.ep >= c.tp) | (not rules.ep_at_least_tp),
        f"in {title}, ep must be at least tp",
        "ep tp",
        "Raise ep or lower tp",
        Tier.FRAMEWORK,
    )
    yield Rule(
        (c.tp == 1) | (c.sequence_parallel == 1),
        "experts with tp above 1 need sequence parallelism",
        "tp cp seq_len",
        "Leave it on, and let tp × cp divide the sequence length",
        Tier.FRAMEWORK,
    )


def batch_rules(c: Columns) -> Iterator[Rule]:
    yield Rule(
        c.global_batch % (c.dp * c.micro_batch) == 0,
        "dp × micro_batch must divide the global batch",
        "dp micro_batch global_batch",
        lambda row: (
            "Change micro_batch or the degrees, or use a global batch of "
            + _nearest_multiples(row["global_batch"], row["dp"] * row["micro_batch"])
        ),
    )


def mode_rules(job: Job, c: Columns) -> Iterator[Rule]:
    model, rules, title = job.chain, job.framework.rules, job.framework.title
    yield Rule(
        (c.shard_group == AUTO) | (c.data_group % c.shard_group == 0),
        "shard_group must divide dp × cp",
        "shard_group dp cp",
        lambda row: f"Use shard_group {_one_of(divisors(row['data_group']))}",
    )
    yield Rule(
        (c.sequence_parallel == 0) | (c.seq_len % (c.tp * c.cp) == 0),
        "with sequence parallelism, tp × cp must divide the sequence length",
        "tp cp seq_len",
        "Pad the sequences or turn it off",
        Tier.FRAMEWORK,
    )
    by_heads = (c.cp > 1) & (c.cp_mode == NAMED_VALUES["cp_mode"].index("all_to_all"))
    kv_heads = _common_divisor(model.cuts("kv_heads"))
    yield Rule(
        ~by_heads | (kv_heads % (c.tp * c.cp) == 0),
        f"with cp_mode all_to_all, tp × cp must divide the {kv_heads} key-value heads",
        "tp cp",
        "Lower one of them, or use cp_mode ring",
        Tier.FRAMEWORK,
    )
    yield Rule(
        (c.pp == 1) | (c.zero_stage <= rules.highest_pipelined_zero_stage),
        f"{title} runs a pipeline only up to zero_stage {rules.highest_pipelined_zero_stage}",
        "pp zero_stage",
        "Lower zero_stage or use pp 1",
        Tier.FRAMEWORK,
    )
    if isinstance(model, FoldedGraph):
        yield Rule(
            np.isin(c.recompute, [RECOMPUTE.index("none"), RECOMPUTE.index("full")]),
            "a layer graph's blocks are recomputed whole or not at all",
            "recompute",
            "Use none or full",
        )
    yield from _combination_rules(job, c, by_heads)
    yield from offload_rules(job, c)
    yield _offered(job, c, "zero_stage", rules.zero_stages)
    yield _offered(job, c, "recompute", rules.recompute)
    modes = {*rules.cp_modes, *rules.cp_modes_on_request}
    yield _offered(job, c, "cp_mode", modes, unless=c.cp == 1)
    for name, unused, offered in (
        ("shard_group", c.shard_group == AUTO, rules.hybrid_sharding),
        ("sequence_parallel", c.sequence_parallel == 0, rules.sequence_parallel),
    ):
        yield Rule(unused | offered, f"{title} has no {name}", name, "Leave it out", Tier.FEATURE)
    yield from switch_rules(job, c)
    yield from launch_rules(job, c)


def schedule_rules(
    job: Job, c: Columns, *, split_given: Any = False, order: Order | None = None
) -> Iterator[Rule]:
    layers, rules = job.chain.layers, job.framework.rules
    chunks = c.pp * c.virtual_stages
    yield from order_rules(job, c, order)
    yield from shape_rules(job, c)
    movable = layers - job.tower_layers
    yield Rule(
        split_given | (chunks <= movable + 2),
        f"the {movable} layers, the embedding and the head fill at most {movable + 2} stages",
        "pp virtual_stages",
        "Lower one of them, or give layers_per_stage",
        Tier.FRAMEWORK,
    )
    yield Rule(
        (chunks <= MAX_CHUNKS) & (1.0 * chunks * c.micro_batches <= MAX_PASSES),
        f"a step may have {MAX_CHUNKS:,} stages, and {MAX_PASSES:,} stages × micro-batches",
        "pp virtual_stages micro_batches",
        "Use a larger micro_batch or a smaller global batch",
    )
    yield Rule(
        rules.uneven_stages | (layers % chunks == 0),
        f"in {job.framework.title}, pp × virtual_stages must divide the {layers} layers",
        "pp virtual_stages",
        _with_divisors("Make their product", layers),
        Tier.FRAMEWORK,
    )
    yield _offered(job, c, "schedule", {*rules.schedules, *rules.schedules_on_request})
    yield from overlap_schedule_rules(job, c)
    yield from launch_schedule_rules(job, c)


def _combination_rules(job: Job, c: Columns, by_heads: Flags) -> Iterator[Rule]:
    rules, title = job.framework.rules, job.framework.title
    group = np.where(c.shard_group == AUTO, c.data_group, c.shard_group)
    if rules.experts_share_copies and job.chain.cuts("experts"):
        yield Rule(
            (c.zero_stage == 0) | (c.expert_data_group * group % c.data_group == 0),
            f"in {title}, dp × cp / shard_group must divide the ranks that hold each expert",
            "shard_group ep",
            "Raise shard_group or lower ep",
            Tier.FRAMEWORK,
        )
    if rules.shards_hold_cp_and_ep:
        shards = np.where(c.zero_stage > 0, group, 1)
        yield Rule(
            (shards % c.cp == 0) & (shards * c.tp % c.ep == 0),
            f"in {title}, cp must divide the ranks that ZeRO shards over, and ep those times tp",
            "zero_stage tp cp ep",
            "Use zero_stage 2 or 3, with a larger shard_group or none",
            Tier.FRAMEWORK,
        )
    if job.chain.cuts("sinks") and not rules.ring_with_sinks:
        text, fix = f"{title} has no ring for attention sinks", "Use cp 1, or cp_mode all_to_all"
        yield Rule((c.cp == 1) | by_heads, text, "cp", fix, Tier.FEATURE)
    if job.chain.cuts("window") and not rules.ring_with_windows:
        in_two = c.cp_mode == NAMED_VALUES["cp_mode"].index("hierarchical")
        text, fix = f"{title} has no ring for sliding windows", "Use all_gather or all_to_all"
        yield Rule((c.cp == 1) | ~in_two, text, "cp_mode", fix, Tier.LAUNCH)
    for least in rules.never_together:
        yield Rule(
            reduce(np.logical_or, (getattr(c, name) < value for name, value in least.items())),
            f"{title} cannot combine {', '.join(f'{name} {n}+' for name, n in least.items())}",
            " ".join(least),
            "Lower one of them",
            Tier.FEATURE,
        )


def _supported_axis(job: Job, c: Columns, axis: str) -> Rule:
    return Rule(
        (getattr(c, axis) == 1) | (axis in job.framework.rules.parallelism),
        f"{job.framework.title} has no {axis}",
        axis,
        f"Use {axis} 1 or another framework",
        Tier.FRAMEWORK,
    )


def _offered(job: Job, c: Columns, name: str, offered: Iterable[Any], unless: Any = False) -> Rule:
    values = sorted(offered)
    table = np.array([value in values for value in NAMED_VALUES.get(name, range(4))])
    return Rule(
        table[getattr(c, name)] | unless,
        f"{job.framework.title} runs {name} {_one_of(values)}",
        name,
        "Use one of those, or another framework",
        Tier.FEATURE,
    )


def _common_divisor(sizes: Sequence[int]) -> int:
    """0 if there are none. A lone size comes back as it is, and so stays traced on a tape."""
    return reduce(math.gcd, sizes or [0])


def _with_divisors(words: str, *sizes: int) -> Callable[[Row], str]:
    return lambda _: f"{words} {_one_of(divisors(math.gcd(*sizes)))}"


def _one_of(values: Iterable[Any]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last


def _nearest_multiples(value: int, step: int) -> str:
    below = value // step * step
    return _one_of([below, below + step] if below else [step])
