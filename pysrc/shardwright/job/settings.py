"""Every setting that the planners share, each declared once."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Annotated, Any, Literal, TypeAlias, TypedDict

from pydantic import BeforeValidator, Field

from shardwright.files.checked import Checked, Count, CountOrZero, Efficiency, NotNegative, Positive
from shardwright.files.text import PathLike
from shardwright.hardware import Calibration, OpTimes
from shardwright.hardware.cost_model import CostModel
from shardwright.job.declaring import About, AnySpelling, derived, plain_name, settings_of, spelling
from shardwright.job.framework import FrameworkSource, GradientPrecision
from shardwright.job.layout import Accumulation, Layout
from shardwright.job.switches import (
    SCALINGS,
    AttentionBackend,
    CrossEntropy,
    CudaGraphs,
    Dispatcher,
    Fp8Recipe,
    RecomputeModules,
    Routing,
)
from shardwright.job.tuning import (
    Frozen,
    KernelSet,
    Method,
    Objective,
    Offload,
    Targets,
    WeightPrecision,
    members,
)
from shardwright.models.model import Model
from shardwright.models.parts.ops import Loss
from shardwright.models.transformer import Transformer

Precision: TypeAlias = Literal["bf16", "fp16", "fp8", "fp4", "fp32"]
Attention: TypeAlias = Literal["flash", "efficient", "unfused"]
Optimizer: TypeAlias = Literal[
    "adam", "adam_bf16", "adam_8bit", "muon", "momentum", "sgd", "adafactor", "none"
]

_PRECISION_NAMES = {"mixed": "bf16", "amp": "bf16", "tf32": "fp32", "nvfp4": "fp4"}

OF_THE_MODEL = re.compile(r"mla|flash\+sliding\d+")
"""A table of runs names the model's kind of attention in place of its flash kernel."""


def _kernel(value: Any) -> Any:
    name = plain_name(value)
    return "flash" if OF_THE_MODEL.fullmatch(str(name)) else name


class Cluster(Checked):
    """Figures that replace those of the GPU's file."""

    gpus_per_node: Annotated[Count | None, About("GPUs in one machine.")] = None
    network_gbps: Annotated[
        Annotated[float, Field(ge=1e-6)] | None,
        About("Network speed for each GPU, in gigabits a second."),
    ] = None
    latency_us: Annotated[
        Annotated[float, Field(ge=0, le=1e12)] | None, About("Network latency, in microseconds.")
    ] = None
    memory_gib: Annotated[Positive | None, About("Memory of each GPU, in GiB.")] = None
    host_memory_gib: Annotated[Positive | None, About("Memory of each machine, in GiB.")] = None


class Restated(Checked):
    """Other settings, in the terms of a table of runs."""

    gpu_mem_gb: Annotated[
        Positive | None, About("The GPU's memory as it is sold, which picks among its models.")
    ] = None
    node_network_gbps: Annotated[
        Positive | None, About("Network speed of a whole machine, in gigabits a second.")
    ] = None
    fsdp_mixed_precision: Annotated[
        Annotated[Literal["default", "pure", "full"], AnySpelling] | None,
        About("Composer's mode. pure reduces gradients in bf16."),
    ] = None


class Recipe(Checked):
    """Choices that hold however the work is split. Those with no default take the framework's."""

    precision: Annotated[
        Precision,
        BeforeValidator(spelling(**_PRECISION_NAMES, **dict.fromkeys(SCALINGS, "fp8"))),
        About("Of the linear layers: bf16 (or mixed), fp16, fp8, fp4 or fp32."),
    ] = "bf16"
    attention: Annotated[Attention, BeforeValidator(_kernel), About("flash, efficient or unfused.")]
    loss: Annotated[Loss, AnySpelling, About("plain, fused or chunked.")]
    optimizer: Annotated[
        Optimizer,
        BeforeValidator(spelling(adamw="adam")),
        About("adam (or adamw), adam_bf16, adam_8bit, muon, momentum, sgd, adafactor or none."),
    ] = "adam"
    fused_optimizer: Annotated[bool, About("The optimizer's step needs no temporaries.")]
    gradient_precision: Annotated[GradientPrecision, AnySpelling, About("fp32 or bf16.")]
    keep_gradients: Annotated[
        bool, About("Gradients stay between steps, as with zero_grad(set_to_none=False).")
    ] = False
    compiled: Annotated[
        bool,
        About("Whether element-wise kernels are fused.", "--compiled/--eager", ("compile",)),
    ]
    kernels: Annotated[
        KernelSet,
        BeforeValidator(spelling(liger="triton")),
        About("eager, or triton for fused norms, rotations and gates, such as Liger's."),
    ] = "eager"
    grouped_gemm: Annotated[bool, About("Experts run in one kernel, and not in a loop.")] = True
    tp_overlap: Annotated[
        bool,
        About("Hide tensor traffic behind products.", aliases=("async_tp",)),
    ] = False
    routing_imbalance: Annotated[
        float, Field(ge=1, le=1000), About("Tokens at the busiest expert rank, over the mean.")
    ] = 1.0
    encoder_tokens: Annotated[
        CountOrZero | None,
        About("What a vision tower (patches) or an encoder sees of each sample. 0 is text only."),
    ] = None
    mtp_layers: Annotated[
        int, Field(ge=0, le=16), About("Multi-token-prediction layers to train with the model.")
    ] = 0
    forward_only: Annotated[bool, About("Batch inference: no backward, no optimizer.")] = False
    headroom: Annotated[
        float, Field(ge=0, lt=1), About("The share of memory that a plan keeps free.")
    ] = 0.05

    fp8_recipe: Annotated[
        Fp8Recipe | None, About("delayed, tensorwise, blockwise or mxfp8; by the GPU if unset.")
    ] = None
    fp8_param_gather: Annotated[bool, About("FP8 and FP4 weights are stored and gathered so.")]
    fp8_attention: Annotated[bool, About("Attention's products run in FP8 too.")] = False
    dispatcher: Annotated[
        Dispatcher, About("How tokens reach experts: alltoall, allgather, deepep or hybridep.")
    ] = "alltoall"
    routing: Annotated[
        Routing, About("learned; forced into balance; or drop, at a capacity of 1.")
    ] = "learned"
    routing_nodes: Annotated[
        Count | None, About("The most nodes that a token goes to; the model's limit if unset.")
    ] = None
    ep_overlap: Annotated[bool, About("Hide expert traffic behind another micro-batch.")] = False
    shared_expert_overlap: Annotated[bool, About("Hide it behind the shared expert.")] = False
    fused_grouped_mlp: Annotated[
        bool, About("Experts' activations and casts run inside their products.")
    ] = False
    recompute_modules: Annotated[
        RecomputeModules,
        About("Some of core_attn, layernorm, moe_act, mla_up_proj, mlp, moe and shared_experts."),
    ] = "none"
    offload_layers: Annotated[
        CountOrZero, About("The activations of the first so many blocks go to the host.")
    ] = 0
    cuda_graphs: Annotated[
        CudaGraphs, About("none, layers, full_iteration, or modules such as attn,moe_router.")
    ] = "none"
    channels_last: Annotated[
        bool, About("A layer graph's images are stored as tensor cores read them (NHWC).")
    ] = False
    dp_overlap: Annotated[bool, About("Reduce gradients during backward.")]
    param_gather_overlap: Annotated[bool, About("Gather updated weights during forward.")]
    pp_overlap: Annotated[bool, About("Send during compute, with virtual stages.")]
    cross_entropy: Annotated[
        CrossEntropy | None, About("Megatron's none or native, which are plain; or te, fused.")
    ] = None
    attention_backend: Annotated[
        AttentionBackend, About("Megatron's auto, flash, fused (cuDNN) or unfused.")
    ] = "auto"
    dropout: Annotated[
        Annotated[float, Field(ge=0, lt=1)] | None, About("Replaces the model's own.")
    ] = None
    deterministic: Annotated[bool, About("Only kernels that repeat to the last bit.")] = False
    unfused_accumulation: Annotated[
        bool, About("Gradients are added up outside their matrix product.")
    ] = False
    experimental: Annotated[
        bool, About("Also search what the framework's source calls experimental.")
    ] = False

    method: Annotated[
        Method,
        BeforeValidator(spelling(pretrain="full", pretraining="full", sft="full")),
        About("full, lora or qlora."),
    ] = "full"
    lora_rank: Annotated[
        Annotated[int, Field(ge=0, le=1 << 14)] | None, About("Of each adapter; 16 if unset.")
    ] = None
    lora_targets: Annotated[
        Targets | None,
        About("Some of q,k,v,o,gate,up,down; all if unset. +embedding and +head train whole."),
    ] = None
    lora_dropout: Annotated[
        Annotated[float, Field(ge=0, lt=1)] | None, About("On each adapter's input.")
    ] = None
    frozen: Annotated[Frozen, About("Some of tower, embedding and head, joined by +.")] = "none"
    frozen_layers: Annotated[CountOrZero, About("The first so many blocks do not train.")] = 0
    weight_precision: Annotated[
        WeightPrecision,
        About(
            "Of frozen weights: bf16, fp32, fp8, int8, nf4, gptq4 or fp4. In full training, of "
            "the master copy: fp32, or bf16 for none."
        ),
    ]
    autocast: Annotated[bool, About("The model runs under torch.autocast: Trainer's bf16=True.")]
    upcast_frozen: Annotated[
        bool, About("Unquantized frozen weights go to fp32: prepare_model_for_kbit_training.")
    ] = False
    no_sync: Annotated[
        bool, About("FSDP reduces once a step, and until then holds every gradient whole.")
    ] = False
    optimizer_in_backward: Annotated[
        bool, About("Each gradient is applied and freed as soon as it is made.")
    ] = False
    offload: Annotated[
        Offload,
        About("none, paged_optimizer, or some of weights, optimizer and activations, joined by +."),
    ] = "none"
    expandable_segments: Annotated[bool, About("The mode of PyTorch's CUDA allocator.")] = False
    packed: Annotated[bool, About("Every sequence is full; if not, seq_len is the longest.")] = True
    mean_seq_len: Annotated[
        Annotated[float, Field(ge=1)] | None, About("The mean length of padded batches.")
    ] = None
    document_len: Annotated[
        Count | None, About("Packed documents of this mean length attend only within themselves.")
    ] = None
    objective: Annotated[Objective, AnySpelling, About("sft, dpo or distill.")] = "sft"

    tokens: Annotated[
        Annotated[Positive, Field(le=1e30)] | None, About("Tokens to train on, such as 15e12.")
    ] = None
    goodput: Annotated[
        Efficiency, Field(ge=1e-6), About("The share of the time that goes into useful steps.")
    ] = 1.0
    gpu_hour_price: Annotated[
        Annotated[NotNegative, Field(le=1e12)] | None, About("The price of one GPU for one hour.")
    ] = None

    @property
    def targets(self) -> frozenset[str]:
        return members(self.lora_targets, " ")

    @property
    def sequences(self) -> int:
        """In each sample."""
        return 2 if self.objective == "dpo" else 1

    @property
    def is_own_reference(self) -> bool:
        """With its adapters switched off, the model is the one that training started from."""
        return self.objective == "dpo" and self.method != "full"

    @property
    def uses_host(self) -> bool:
        return bool(self.offloads or self.offload_layers)

    @property
    def offloads(self) -> frozenset[str]:
        return members(self.offload)

    @property
    def recomputed_modules(self) -> frozenset[str]:
        return members(self.recompute_modules, " ")

    @property
    def graphed(self) -> frozenset[str]:
        return members(self.cuda_graphs, " ")

    @property
    def frozen_parts(self) -> frozenset[str]:
        return members(self.frozen)


SETTINGS = {
    setting.name: setting
    for setting in settings_of(Cluster, Restated, Recipe, Layout, Accumulation)
}
ALIASES = {alias: name for name, setting in SETTINGS.items() for alias in setting.about.aliases}

_UNSAID = dict.fromkeys(Recipe.model_fields)


def partial_recipe(stated: Mapping[str, Any]) -> Any:
    """A recipe as far as it was stated, with each value checked. The other settings are None."""
    names = frozenset(name for name, value in stated.items() if value is not None)
    checked = vars(_checker_of(names)(**{name: stated[name] for name in names})) if names else {}
    return SimpleNamespace(**_UNSAID | checked)


@lru_cache(maxsize=256)
def _checker_of(names: frozenset[str]) -> Any:
    """One for all the settings would take longer to build than a small search."""
    return derived("Stated", Checked, {n: (SETTINGS[n].kind, ...) for n in _UNSAID if n in names})


class UnlistedOptions(TypedDict, total=False):
    """The keywords that take one value even in `plan`."""

    gpus_per_node: int | None
    network_gbps: float | None
    latency_us: float | None
    memory_gib: float | None
    host_memory_gib: float | None
    gpu_mem_gb: float | None
    node_network_gbps: float | None
    fsdp_mixed_precision: str | None
    framework: FrameworkSource | None
    calibration: Calibration | PathLike | None
    op_times: OpTimes | None
    cost_model: CostModel | None
    teacher: Transformer | Model | PathLike | None

    attention: str | None
    fused_optimizer: bool | None
    gradient_precision: str | None
    keep_gradients: bool | None
    compiled: bool | None
    grouped_gemm: bool | None
    tp_overlap: bool | None
    routing_imbalance: float | None
    encoder_tokens: int | None
    mtp_layers: int | None
    forward_only: bool | None
    headroom: float | None
    fp8_recipe: str | None
    fp8_param_gather: bool | None
    fp8_attention: bool | None
    dispatcher: str | None
    routing: str | None
    routing_nodes: int | None
    ep_overlap: bool | None
    shared_expert_overlap: bool | None
    fused_grouped_mlp: bool | None
    recompute_modules: str | Iterable[str] | None
    offload_layers: int | None
    cuda_graphs: str | Iterable[str] | None
    channels_last: bool | None
    dp_overlap: bool | None
    param_gather_overlap: bool | None
    pp_overlap: bool | None
    cross_entropy: str | None
    attention_backend: str | None
    dropout: float | None
    deterministic: bool | None
    unfused_accumulation: bool | None
    experimental: bool | None
    lora_rank: int | None
    lora_targets: str | Iterable[str] | None
    lora_dropout: float | None
    frozen: str | Iterable[str] | None
    frozen_layers: int | None
    autocast: bool | None
    upcast_frozen: bool | None
    no_sync: bool | None
    optimizer_in_backward: bool | None
    expandable_segments: bool | None
    packed: bool | None
    mean_seq_len: float | None
    document_len: int | None
    objective: str | None
    tokens: float | None
    goodput: float | None


class Options(UnlistedOptions, total=False):
    """Keywords that every planner takes. None leaves the default."""

    method: str | None
    precision: str | None
    weight_precision: str | None
    optimizer: str | None
    loss: str | None
    kernels: str | None
    offload: str | Iterable[str] | None
    gpu_hour_price: float | None
