"""What a part writes its kernels, traffic and tensors into: a row for each."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from shardwright.models.parts.casts import Scaling, casts_of
from shardwright.models.parts.graphs import is_replayed
from shardwright.models.parts.sizes import (
    CP,
    MICRO_BATCH,
    SEQ_LEN,
    SEQUENCE_PARALLEL,
    SEQUENCE_SHARDS,
    TP,
    Amount,
    Size,
    as_size,
    is_split,
)
from shardwright.models.parts.tuning import Tuning

AttentionKernel: TypeAlias = Literal["flash", "unfused"]
Loss: TypeAlias = Literal["plain", "fused", "chunked"]
Dispatcher: TypeAlias = Literal["alltoall", "allgather", "deepep", "hybridep"]
Routing: TypeAlias = Literal["learned", "forced", "drop"]
CrossEntropy: TypeAlias = Literal["none", "native", "te"]
Traffic: TypeAlias = Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "send"]
Kind: TypeAlias = Literal[
    "amount",
    "linear",
    "product",
    "fp32_product",
    "attention",
    "stream",
    "arithmetic",
    "hidden",
    Traffic,
]
"""How a row's sizes give its value. An amount is its own value. A linear layer, in the recipe's
precision, and any other product take (m, n, k, count); attention (rows, keys, head_dim); a
streaming kernel its bytes, and arithmetic the FLOPs inside one; and traffic (bytes, ranks, NVLink
domains)."""
Pass: TypeAlias = Literal["forward", "input_gradient", "weight_gradient"]
Role: TypeAlias = Literal[
    Pass,
    "launches",  # kernels that the host starts in the forward pass
    "saved",
    "scores",  # those of the saved bytes that recomputing attention's core frees
    "discarded",  # those that `recompute_modules` frees
    "logits",
    "common",  # made once in a pass, for all the blocks of one kind
    "output",  # of a matrix product
    "gradient",  # of its weight
    "deferred",  # the inputs and output gradients that a weight gradient needs
    "working",  # held only while an op runs backward; the largest counts
    "loss_forward_working",
    "loss_working",
    "forward_working",  # at an adapter's peak, above all that its part saves; the largest counts
    "unpacked",  # a whole weight that one product makes for itself; the largest counts
    "packed",  # values of quantized weights
    "adapted",  # values of adapters
    "target",  # its module is a name that an adapter can take
]
Targets: TypeAlias = str | Mapping[str, Amount]
"""The names of the module that a product is, such as "q k v" for a fused one. If it stands for
several modules, the outputs of each."""

Branch: TypeAlias = Literal["other", "latent_attention", "mlp", "experts"]
"""What a residual branch computes, where that changes what its other parts do."""

MASK_BYTES = 1
FP32_BYTES = 4
INDEX_BYTES = 8
_SCALE_BYTES = {"blockwise": FP32_BYTES / 128, "mxfp8": 1 / 32, "nvfp4": 1 / 16}
"""For each value."""


class Kernels(NamedTuple):
    """Which kernels the training software runs. The defaults are well-fused 16-bit ones."""

    value_bytes: float = 2
    scaling: Scaling | None = None
    """How linear layers cast their operands to 8 bits or fewer, if they do."""
    attention: AttentionKernel = "flash"
    loss: Loss = "plain"
    plain_ops: bool = False
    """Norms, rotations and gates are separate PyTorch ops, as in Hugging Face's models."""
    vocab_multiple: int = 1
    """Each GPU's part of the vocabulary is padded to a multiple of this."""
    triton: bool = False
    """Norms, rotations and gates are fused even so, as by Liger."""
    grouped_gemm: bool = True
    """Otherwise a loop runs the experts one by one."""
    runs_peft: bool = False
    """The model is transformers' own, and its adapters are PEFT's."""
    transformer_engine: bool = False
    """Its layers cast inside the kernel before, and save what they have cast."""
    plain_tp: bool = False
    """Tensor parallelism is separate PyTorch ops, so a product saves its gathered input."""
    fp8_attention: bool = False
    dispatcher: Dispatcher = "alltoall"
    routing: Routing = "forced"
    routing_nodes: int | None = None
    fused_grouped_mlp: bool = False
    cross_entropy: CrossEntropy | None = None
    deterministic: bool = False
    recomputed: frozenset[str] = frozenset()
    graphed: frozenset[str] = frozenset()
    """These two hold the words of `recompute_modules` and `cuda_graphs`."""
    tuning: Tuning = Tuning()
    masked_attention: bool = False
    """PyTorch's efficient attention reads a mask of every query against every key."""

    @property
    def quantised(self) -> bool:
        return self.scaling is not None

    @property
    def operand_bytes(self) -> float:
        """Of each value that a linear layer reads."""
        return {None: self.value_bytes, "nvfp4": 0.5}.get(self.scaling, 1)

    @property
    def saved_operand_bytes(self) -> float:
        """Transformer Engine saves an input as it cast it, with its scales. torchao does not."""
        if not (self.scaling and self.transformer_engine):
            return self.value_bytes
        return self.operand_bytes + _SCALE_BYTES.get(self.scaling, 0)

    @property
    def attention_bytes(self) -> float:
        """Of each query, key and value that attention saves."""
        return 1 if self.fp8_attention else self.value_bytes

    @property
    def merges_adapters(self) -> bool:
        """Experts' adapters are added to a copy of their weights."""
        return self.runs_peft and self.grouped_gemm

    @property
    def plain_norms(self) -> bool:
        return self.plain_ops and not self.triton

    @property
    def stream_widening(self) -> Size:
        """The bytes that each value of the residual stream has above 16 bits."""
        return (1 - Size.axis("sharded")) * (self.tuning.wide_stream * (FP32_BYTES - 2))


class Row(NamedTuple):
    kind: Kind
    role: Role
    module: str
    sizes: tuple[Size, ...]
    times: Size
    """Multiplies its value."""
    traffic: Sequence[int] = ()
    behind: Sequence[int] = ()
    """For hidden traffic: the rows that run side by side."""
    redone: bool = False
    """It is part of a module that runs forward again in the backward pass."""


class Ops:
    """One micro-batch through one part, on one GPU.

    Modules name the ops, for measured times and for recompute policies. Traffic goes under
    "tensor", "context" and "expert".
    """

    def __init__(self, kernels: Kernels, seq_len: Size | int | None = None) -> None:
        self.kernels, self.value_bytes = kernels, kernels.value_bytes
        self.rows: list[Row] = []
        self.branch: Branch = "other"
        self.seq_len = SEQ_LEN if seq_len is None else as_size(seq_len)
        self.tokens = MICRO_BATCH * self.seq_len / CP
        """Those that the GPU's matrix products see."""
        self.own_tokens = self.tokens / SEQUENCE_SHARDS
        """Those that it holds between them: fewer, with sequence parallelism."""

    def add(self, kind: Kind, role: Role, module: str, *sizes: Amount, times: Amount = 1) -> int:
        self.rows.append(Row(kind, role, module, tuple(map(as_size, sizes)), as_size(times)))
        return len(self.rows) - 1

    def count(self, role: Role, module: str, amount: Amount) -> None:
        if role != "launches" or not is_replayed(module, self.kernels.graphed):
            self.add("amount", role, module, amount)

    def save(self, module: str, values: Amount, value_bytes: float | None = None) -> None:
        """Keeps values for the backward pass."""
        self.count("saved", module, values * (value_bytes or self.value_bytes))

    @contextmanager
    def checkpoint(self, name: str, inputs: Amount = 0) -> Iterator[None]:
        """If `recompute_modules` has this name, the ops inside run twice.

        Of the values that they save, only `inputs` are kept meanwhile.
        """
        first = len(self.rows)
        yield
        if name not in self.kernels.recomputed:
            return
        for at, row in enumerate(self.rows[first:], first):
            self.rows[at] = row._replace(redone=True)
            if row.role == "saved" and not row.redone:
                self.rows.append(row._replace(role="discarded"))
        self.count("discarded", "", inputs * -self.value_bytes)

    def calls(self, module: str, count: Amount) -> Amount:
        """How many kernels run `count` products, one after another."""
        return count if module.startswith("experts") and not self.kernels.grouped_gemm else 1

    def trains(self, module: str) -> bool:
        return self.kernels.tuning.trains_module(module)

    def keeps_input(self, target: str) -> bool:
        """Whether the product of this name, or its adapter, saves its input."""
        adapters = self.kernels.tuning.adapters
        return self.trains(target) or (adapters is not None and target in adapters.targets)

    def save_input(self, module: str, values: Amount) -> None:
        """Keeps values that only a weight's gradient reads."""
        self.save(module, values * self.trains(module))

    def save_operand(self, module: str, values: Amount) -> None:
        """The same, if only one linear layer reads them, in the recipe's precision."""
        self.save(module, values * self.trains(module), self.kernels.saved_operand_bytes)

    def save_gathered(self, module: str, width: int, share: Amount = 1) -> None:
        """The other ranks' tokens of a product's input, where backward does not gather again."""
        if self.kernels.plain_tp:
            self.save_input(module, (self.tokens - self.own_tokens) * width * share)

    def needs(self, values: Amount) -> None:
        """Values that an op holds only while it runs backward."""
        self.count("working", "", values * self.value_bytes)

    def elementwise(
        self, module: str, forward: Amount, backward: Amount, launches: int = 1
    ) -> None:
        """Memory-bound work that reads and writes this many values in each pass."""
        kernels = launches if self.kernels.plain_ops else 1
        size = self.value_bytes / kernels * Size.axis("elementwise_traffic")
        self.add("stream", "forward", module, forward * size, times=kernels)
        self.add("stream", "input_gradient", module, backward * size, times=kernels)
        self.count("launches", module, launches)

    def norm(self, module: str, values: Amount, *, rms: bool = True) -> None:
        """Saves its input, but not its output."""
        if rms and self.kernels.plain_norms:
            # It casts to fp32, squares, averages, scales, casts back and weights.
            self.elementwise(module, 18 * values, 27 * values, launches=8)
            self.save(module, values, FP32_BYTES + self.value_bytes * self.trains(module))
        else:
            self.elementwise(module, 2 * values, 3 * values)
            self.save(module, values)

    def linear(
        self,
        module: str,
        rows: Amount,
        inputs: Amount,
        outputs: Amount,
        *,
        count: Amount = 1,
        full_precision: bool = False,
        targets: Targets = "",
    ) -> list[int]:
        """`count` products of [rows, inputs] by a weight. Returns their forward rows."""
        grouped = module.startswith("experts") and self.kernels.grouped_gemm
        kind: Kind = "product" if full_precision else "linear"
        casts_inside = grouped and self.kernels.fused_grouped_mlp
        times = self.calls(module, count)
        each = as_size(count) / times
        runs = 1 / Size.axis("grouped_gemm_speed") if grouped and not casts_inside else times
        forward = [self.add(kind, "forward", module, rows, outputs, inputs, each, times=runs)]
        self.add(kind, "input_gradient", module, rows, inputs, outputs, each, times=runs)
        last = self.add(kind, "weight_gradient", module, outputs, inputs, rows, each, times=runs)
        weights, all_rows = count * inputs * outputs, count * rows
        if grouped and self.kernels.transformer_engine:
            # It adds to the gradient in place. With few tokens for each expert, that sets the time.
            summed = 2 * weights * Size.axis("gradient_bytes")
            self.hide([self.add("stream", "weight_gradient", module, summed)], [last], 1)
        if self.kernels.scaling and not (full_precision or casts_inside):
            casts = casts_of(
                self.kernels.scaling, transformer_engine=self.kernels.transformer_engine
            )
            cast = casts.inputs * all_rows * inputs + casts.weights * weights
            forward += [self.add("stream", "forward", module, cast * Size.axis("cast_traffic"))]
            cast = casts.gradients * all_rows * outputs
            self.add("stream", "input_gradient", module, cast * Size.axis("cast_traffic"))
            self.count("launches", module, times * casts.launches)
        added = weights * Size.axis("accumulation_bytes")
        self.add("stream", "weight_gradient", module, added, times=Size.axis("accumulates"))
        self.count("launches", module, times)
        self.count("output", module, self.value_bytes * all_rows * outputs)
        self.count("gradient", module, self.value_bytes * weights)
        kept_bytes = self.value_bytes if full_precision else self.kernels.saved_operand_bytes
        self.count("deferred", module, kept_bytes * all_rows * (inputs + outputs))
        return forward

    def collective(
        self, kind: Traffic, role: Pass, module: str, values: Amount, axis: str, times: Amount = 1
    ) -> int:
        """Among the ranks of an axis: tp, cp, ep or expert_tp."""
        group = Size.axis(axis), Size.axis(f"{axis}_domains")
        return self.add(kind, role, module, values * self.value_bytes, *group, times=times)

    def hide(
        self,
        traffic: Sequence[int],
        behind: Sequence[int],
        share: Amount,
        cover: Amount = 1,
        module: str = "",
    ) -> None:
        """Takes off `share` of the traffic that fits within `cover` of the other rows' time."""
        role, module = self.rows[traffic[0]].role, module or self.rows[traffic[0]].module
        sizes = (as_size(cover),)
        self.rows.append(Row("hidden", role, module, sizes, as_size(share) * -1, traffic, behind))

    def tensor_exchange(self, width: int, products: Sequence[int], *, pairs: float = 1) -> None:
        """The traffic around a column-split and a row-split product.

        That is an all-reduce each way or, with sequence parallelism, a gather and a scatter.
        """
        values, split = self.tokens * width, pairs * SEQUENCE_PARALLEL
        forward_share = Size.axis("tp_overlap") * SEQUENCE_PARALLEL
        backward_share = Size.of(np.maximum, forward_share, Size.axis("backward_tp_overlap"))
        shares: dict[Pass, Size] = {"forward": forward_share, "input_gradient": backward_share}
        for role, share in shares.items():
            traffic = [
                self.collective("all_gather", role, "tensor", values, "tp", split),
                self.collective("reduce_scatter", role, "tensor", values, "tp", split),
                self.collective("all_reduce", role, "tensor", values, "tp", pairs - split),
            ]
            self.hide(traffic, products, share)
        self.count("launches", "tensor", is_split(TP) * (pairs + split))
