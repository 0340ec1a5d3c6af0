"""A training framework's profile: what it can run, how it runs it, and how fast."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self, TypeAlias, get_args

from pydantic import Field, model_validator

from shardwright.errors import InputError, suggestion
from shardwright.files.catalogue import Catalogue
from shardwright.files.checked import Checked, Count, NotNegative, Positive, Share
from shardwright.files.text import PathLike
from shardwright.job.schedules import ScheduleName
from shardwright.job.tuning import KernelSet, Offload
from shardwright.models.parts.ops import AttentionKernel, Loss

FRAMEWORKS = Catalogue("framework", Path(__file__).parents[1] / "frameworks")

DEFAULT_FRAMEWORK = "megatron"
GENERAL_FRAMEWORK = "general"
GRAPH_FRAMEWORK = "fsdp"
"""The default for a layer graph."""
ADAPTER_FRAMEWORK = "transformers"
"""The default for LoRA and QLoRA."""

_ON_TRANSFORMERS = re.compile(
    r"\b(hf|trl|peft)\b|hugging|transformers|accelerate|axolotl|llama.?factory|swift|unsloth|lora"
)

Axis: TypeAlias = Literal["tp", "cp", "dp", "pp"]
Combined: TypeAlias = Literal["tp", "pp", "cp", "ep", "zero_stage"]
ZeroStage: TypeAlias = Annotated[int, Field(ge=0, le=3)]
ContextMode: TypeAlias = Literal["ring", "all_to_all", "all_gather", "hierarchical"]
GradientPrecision: TypeAlias = Literal["fp32", "bf16"]
Recompute: TypeAlias = Literal["none", "selective", "selective_op", "full"]
Switch: TypeAlias = Literal[
    "tp_overlap",
    "fp8_recipe",
    "fp8_param_gather",
    "fp8_attention",
    "dispatcher",
    "routing",
    "ep_overlap",
    "shared_expert_overlap",
    "fused_grouped_mlp",
    "recompute_modules",
    "cuda_graphs",
]
RECOMPUTE: tuple[Recompute, ...] = get_args(Recompute)


class Rules(Checked):
    """The layouts that the framework can run. docs/frameworks.md explains each key."""

    parallelism: tuple[Literal["tp", "pp", "cp", "ep"], ...]
    schedules: Annotated[tuple[ScheduleName, ...], Field(min_length=1)]
    schedules_on_request: tuple[ScheduleName, ...] = ()
    """It runs these too, but a search leaves them out unless it is asked for them."""
    flexible_rounds: bool = False
    uneven_rounds: bool = False
    """Interleaved 1F1B takes any number of micro-batches from pp up, as its last group may be
    smaller than the others."""
    zero_stages: Annotated[tuple[ZeroStage, ...], Field(min_length=1)]
    """The first is the default."""
    recompute: Annotated[tuple[Recompute, ...], Field(min_length=1)]
    recompute_layers: bool = False
    """It can recompute just the first few blocks of each stage."""
    offload_layers: bool = False
    """It can keep the activations of just the first few blocks on the host."""
    cp_modes: Annotated[tuple[ContextMode, ...], Field(min_length=1)]
    """The first is the default."""
    cp_modes_on_request: tuple[ContextMode, ...] = ()
    launcher: Literal["megatron", "torchtitan", "deepspeed"] | None = None
    """Whose argument checks a layout must pass."""
    switches: dict[Switch, tuple[bool | str, ...]] | None = None
    """The values that it has beside the default. With no table, whatever is asked for is taken."""
    offload: Annotated[tuple[Offload, ...], Field(min_length=1)] = ("none",)
    losses: tuple[Loss, ...] = ()
    kernels: tuple[KernelSet, ...] = ()
    """These three list what a search tries. With none listed, it keeps the default."""
    offloadable: tuple[Literal["weights", "optimizer", "activations", "paged_optimizer"], ...] = ()
    offload_needs_recompute: bool = False
    optimizer_in_backward: bool = False
    highest_pipelined_zero_stage: ZeroStage
    sequence_parallel: bool
    expert_tp: bool
    hybrid_sharding: bool
    replicated_kv_heads: bool
    uneven_stages: bool
    pipelined_tied_embeddings: bool
    ep_at_least_tp: bool
    shards_hold_cp_and_ep: bool
    experts_share_copies: bool
    expert_tp_with_bias: bool
    ring_with_sinks: bool
    ring_with_windows: bool = True
    never_together: tuple[Annotated[dict[Combined, Count], Field(min_length=1)], ...]


class Behaviour(Checked):
    """How it runs them."""

    rank_order: tuple[Axis, Axis, Axis, Axis]
    """Fastest first."""
    attention: AttentionKernel
    attention_kernel: Literal["native", "portable"]
    loss: Loss
    gradient_precision: GradientPrecision
    weight_precision: Literal["fp32", "bf16"] = "fp32"
    adapter_precision: GradientPrecision = "fp32"
    autocast: bool = False
    runs_peft: bool = False
    compiled: bool
    plain_ops: bool = False
    fused_optimizer: bool = True
    vocab_multiple: Count
    overlaps_gradients: bool
    overlaps_weight_gather: bool
    overlaps_sends: bool
    scatters_sends: bool
    scatters_zero1_gradients: bool
    pipeline_keeps_gathered: bool
    lazy_gradients: bool
    casts_gradients: bool = True
    placeholder_gradients: bool
    weight_shard_bytes: NotNegative
    master_weight_bytes: NotNegative
    extra_gradient_bytes: NotNegative
    accumulation_bytes: NotNegative
    runtime_gib: NotNegative
    pcie_nccl_gib: NotNegative = 0
    nvlink_nccl_gib: NotNegative = 0
    stranded_share: NotNegative | None = None
    plain_replicas: bool = False
    wide_embedding_moments: bool = False
    copies_gradients: bool = False
    bucket_values: NotNegative = 0
    message_values: NotNegative = 0
    sends_16_bits_from: ZeroStage | None = None
    transformer_engine: bool = False
    plain_tp: bool = False

    @model_validator(mode="after")
    def _orders_every_axis(self) -> Self:
        if len(set(self.rank_order)) != len(self.rank_order):
            raise InputError(f"rank_order is {self.rank_order}; name tp, cp, dp and pp once each.")
        return self


class Constants(Checked):
    """How fast it runs them, and with how much memory. Fitted to measured runs."""

    gemm_speed: Positive
    attention_speed: Positive
    memory_speed: Positive
    nvlink_speed: Positive
    network_speed: Positive
    congestion: NotNegative
    host_op_us: NotNegative
    host_backward: Positive
    host_collective_us: NotNegative
    host_serial: Share
    host_parameter_us: NotNegative = 0
    host_cudnn_us: NotNegative = 60
    handoff_us: NotNegative
    routing_stall_us: NotNegative
    step_overhead_ms: NotNegative
    graph_overhead_ms: NotNegative | None = None
    overlap_cost: NotNegative
    tp_overlap: Share
    backward_tp_overlap: Share
    ep_overlap: Share = 0.6
    routing_spread: NotNegative = 0.2
    dispatch_speed: Positive = 1
    sorting_traffic: Positive = 1
    expert_stall_us: NotNegative = 0
    grouped_gemm_speed: Positive = 1
    cast_traffic: Positive = 1
    block_scaling_speed: Positive = 1
    fp8_attention_speed: Positive = 1.2
    eager_traffic: Positive
    score_traffic: Positive
    loss_traffic_bytes: NotNegative
    logit_bytes: NotNegative
    fused_logit_copy_bytes: NotNegative = 0
    activation_scale: Positive
    eager_activations: Positive
    allocator_slack: NotNegative
    reserve_gib: NotNegative
    time_error: NotNegative | None = None
    """In a user's profile, it replaces the error of held-out runs."""


class Empirical(Checked):
    """Effects that were measured but are not understood. The general profile has none."""

    network_tp_host_us: NotNegative = 0
    pipelined_tp_host_us: NotNegative = 0
    retained_inputs: NotNegative = 0


class Framework(Checked):
    name: str
    title: str
    measured_as: str = GENERAL_FRAMEWORK
    """The built-in profile whose held-out runs give the range."""
    fitted_on: tuple[str, ...] = ()
    """The GPUs that a `time_error` of its own holds for; all if it names none."""
    rules: Rules
    behaviour: Behaviour
    constants: Constants
    empirical: Empirical = Field(default_factory=Empirical)


FrameworkSource: TypeAlias = Framework | PathLike


def load_framework(source: FrameworkSource) -> Framework:
    """A built-in profile by name, or one from a TOML file."""
    if isinstance(source, Framework):
        return source
    name = FRAMEWORKS.find(source) if isinstance(source, str) else None
    return FRAMEWORKS.load(name or source, _parsed)


def _parsed(source: PathLike) -> Framework:
    return Framework.parse(FRAMEWORKS.fields(source), source)


def built_in_profile(name: str) -> str | None:
    """The profile for a framework as people name it, with or without a version.

    >>> built_in_profile("Megatron-Bridge 26.08"), built_in_profile("my trainer")
    ('megatron', None)
    """
    return FRAMEWORKS.find(name) or FRAMEWORKS.find(re.sub(r"\s+v?\d[\w.]*$", "", name))


def resolve_framework(
    source: FrameworkSource, *, adapts: bool = False
) -> tuple[Framework, tuple[str, ...]]:
    """The profile, and a note if an empty or unknown name gets the nearest or the general one."""
    if not isinstance(source, str) or source.lower().endswith(".toml"):
        return load_framework(source), ()
    if profile := built_in_profile(source):
        return load_framework(profile), ()
    if nearest := _nearest_profile(source, adapts=adapts):
        note = f"There is no profile for {source!r}, so that of {nearest} is used."
        return load_framework(nearest), (note,)
    if not source.strip():
        note = "No framework was named, so the general profile is used."
    else:
        note = f"There is no profile for {source!r}, so the general one is used. "
        note += suggestion(source, FRAMEWORKS.names())
    return load_framework(GENERAL_FRAMEWORK), (note,)


def _nearest_profile(name: str, *, adapts: bool) -> str | None:
    """For a fine-tuning stack, by the words of its name. Nearly all run transformers' models.

    >>> [_nearest_profile(n, adapts=False) for n in ("TRL FSDP2", "ms-swift DeepSpeed", "mine")]
    ['transformers', 'transformers-deepspeed', None]
    """
    name = name.lower()
    if "torchtune" in name:
        return "torchtune"
    if re.search("megatron|nemo", name) or not (adapts or _ON_TRANSFORMERS.search(name)):
        return None
    return "transformers-deepspeed" if re.search("deepspeed|zero", name) else ADAPTER_FRAMEWORK
