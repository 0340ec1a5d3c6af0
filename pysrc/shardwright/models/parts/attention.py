"""Attention, with full or latent projections."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import model_validator

from shardwright.errors import InputError
from shardwright.files.checked import Count
from shardwright.models.parts.attention_core import Core, seen_keys, write_core
from shardwright.models.parts.norm import FORMS, NormForm, save_statistics, write_norm
from shardwright.models.parts.ops import FP32_BYTES, Branch, Kernels, Ops
from shardwright.models.parts.part import (
    Cuts,
    Matrices,
    ParameterGroup,
    Parameters,
    Part,
    Width,
    WidthOrZero,
)
from shardwright.models.parts.sizes import CP, TP, Size, as_size, is_split


class Attention(Part):
    """With grouped keys and values."""

    hidden: Width
    heads: Width
    kv_heads: Width
    head_dim: Width
    window: Count | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    rotary: bool = True
    dropout: bool = False
    causal: bool = True
    chunk: Count | None = None
    """A query sees only the keys of its own run of this many tokens."""
    gate: Literal["none", "head", "value"] = "none"
    """A projection of the input scales the output: once for each head, or for each value."""
    fp32_gate: bool = False
    qk_norm_weights: Literal["head", "all", "none"] = "head"
    """One head's, which all share; their own for all heads; or none."""
    qk_norm_form: NormForm = "rms"
    value_head_dim: Width | None = None
    """If it is not `head_dim`."""
    fused_qkv: bool = False
    """Queries, keys and values come from one product even in eager PyTorch."""
    fp32_softmax: bool = True
    """In eager PyTorch, with unfused attention."""
    softcap: bool = False
    """The scores pass through a tanh."""
    joined_queries: bool = False
    """Eager PyTorch joins their rotated part to the rest, which lays them out head by head."""

    @model_validator(mode="after")
    def _heads_form_groups(self) -> Self:
        check_head_groups(self.heads, self.kv_heads)
        return self

    @property
    def key_dim(self) -> int:
        return self.head_dim

    @property
    def value_dim(self) -> int:
        return self.value_head_dim or self.head_dim

    @property
    def parameters(self) -> Parameters:
        split, replicated, _ = self._projection_parameters()
        split += self.heads * (self.value_dim * self.hidden + self.sinks)
        split += self.heads * self._gates * self.hidden
        normed = {"head": 2, "all": self.heads + self.kv_heads, "none": 0}[self.qk_norm_weights]
        normed *= FORMS[self.qk_norm_form].weights
        replicated += self.out_bias * self.hidden + self.qk_norm * normed * self.head_dim
        return Parameters(split, replicated)

    @property
    def cuts(self) -> Cuts:
        kind = {"window": self.window is not None, "latent": isinstance(self, LatentAttention)}
        return Cuts(heads=self.heads, kv_heads=self.kv_heads, sinks=self.sinks, **kind)

    @property
    def matrices(self) -> Matrices:
        rows = [self.heads * self.head_dim, *(self.kv_heads * own for own in self._kv_widths)]
        projections = ((own, self.hidden) for own in ([sum(rows)] if self.fused_qkv else rows))
        return (*projections, (self.hidden, self.heads * self.value_dim))

    def groups(self, kernels: Kernels) -> Iterator[ParameterGroup]:
        yield from super().groups(kernels)
        spare = self._projected_kv_heads(kernels) - self.kv_heads / TP
        spare *= sum(self._kv_widths) * self.hidden
        yield ParameterGroup(spare, multiplied=spare, quantised=True)

    def flops_per_token(self, seq_len: Any) -> Any:
        scores = self.heads * seen_keys(seq_len, self.window, self.chunk, self.causal)
        return super().flops_per_token(seq_len) + 2 * scores * (self.key_dim + self.value_dim)

    def write(self, ops: Ops) -> None:
        heads, kv_heads = self.heads / TP, self._own_kv_heads
        products = self._project(ops, heads, kv_heads)
        mask = (self.window, self.dropout, self.chunk, self.causal)
        core = Core(heads, kv_heads, self.key_dim, self.value_dim, *mask)
        write_core(ops, core._replace(fp32_softmax=self.fp32_softmax, softcap=self.softcap))
        outputs = ops.tokens * heads * self.value_dim
        if self.joined_queries and ops.kernels.plain_ops and ops.kernels.attention == "flash":
            ops.save("attention", outputs)  # laid out as the queries, so the projection copies it
        if self._gates:
            products += ops.linear("qkv", ops.tokens, self.hidden, heads * self._gates)
            ops.elementwise("attention_out", 3 * outputs, 5 * outputs, launches=2)
            gates = ops.tokens * heads * self._gates
            ops.save("attention_out", outputs + gates)
            ops.save(
                "attention_out", gates * (self.fp32_gate and ops.kernels.plain_ops), FP32_BYTES
            )
        ops.save("attention_out", outputs, _output_bytes(ops.kernels))
        merged = heads * self.value_dim
        products += ops.linear("attention_out", ops.tokens, merged, self.hidden, targets="o")
        ops.tensor_exchange(self.hidden, products)

    @property
    def _gates(self) -> int:
        return {"none": 0, "head": 1, "value": self.value_dim}[self.gate]

    @property
    def _kv_widths(self) -> tuple[int, ...]:
        """What is projected for each key-value head."""
        return self.head_dim, self.value_dim

    @property
    def _own_kv_heads(self) -> Size:
        """With more tensor-parallel ranks than key-value heads, each rank holds a whole one."""
        return Size.of(np.maximum, self.kv_heads / TP, 1)

    def _projected_kv_heads(self, kernels: Kernels) -> Size:
        """Megatron splits their weights evenly all the same, and gathers the product's output."""
        return self.kv_heads / TP if kernels.transformer_engine else self._own_kv_heads

    def _gather_projections(self, ops: Ops) -> None:
        gathers = is_split(Size.of(np.ceil, TP / self.kv_heads))
        values = ops.tokens * (self.heads * self.head_dim + self.kv_heads * sum(self._kv_widths))
        ops.collective("all_gather", "forward", "tensor", values, "tp", gathers)
        ops.collective("reduce_scatter", "input_gradient", "tensor", values, "tp", gathers)
        ops.count("launches", "tensor", gathers)
        ops.needs(2 * values * gathers)  # the gradient, and its copy in the order of the ranks

    def _projection_parameters(self) -> Parameters:
        projected = self.heads * self.head_dim + self.kv_heads * sum(self._kv_widths)
        return Parameters((self.hidden + self.qkv_bias) * projected, 0)

    def _project(self, ops: Ops, heads: Size, kv_heads: Size) -> list[int]:
        widths = [heads * self.head_dim, *(kv_heads * width for width in self._kv_widths)]
        plain, keyed = ops.kernels.plain_ops, ops.tokens * sum(widths[:2], as_size(0))
        for width in widths[:2] if self.qk_norm else ():
            write_norm(ops, "qkv", ops.tokens * width, self.qk_norm_form)
            rows = ops.tokens * width / self.head_dim
            save_statistics(ops, "qkv", rows, self.head_dim, self.qk_norm_form)
        if self.rotary and plain:  # the cosines and the sines
            ops.count("common", "qkv", 2 * ops.seq_len * self.head_dim * ops.value_bytes)
        if self.rotary and ops.kernels.plain_norms:
            # Each is multiplied twice, half negated, joined and added.
            ops.elementwise("qkv", 10 * keyed, 8 * keyed, launches=10)
        elif self.rotary:
            ops.elementwise("qkv", 2 * keyed, 2 * keyed, launches=2)
        as_views = plain and self.fused_qkv and ops.kernels.attention == "flash"
        as_views &= not (ops.kernels.masked_attention and self.kv_heads < self.heads)  # repeated
        if as_views and self.rotary and not self.qk_norm:
            ops.save("qkv", keyed)  # the values are a view, which keeps the unrotated rest
        if ops.kernels.transformer_engine:
            self._gather_projections(ops)
            widths[1:] = [self._projected_kv_heads(ops.kernels) * w for w in self._kv_widths]
        named, total = dict(zip("qkv", widths, strict=False)), sum(widths, as_size(0))
        # A gate for each value comes from the queries' module, so their adapter covers it.
        adapted = named | {"q": named["q"] + heads * self._gates * (self.gate == "value")}
        if self.fused_qkv or not plain:
            targets = "q k v" if self.fused_qkv else adapted
            return ops.linear("qkv", ops.tokens, self.hidden, total, targets=targets)
        return [
            row
            for name, width in named.items()
            for row in ops.linear(
                "qkv", ops.tokens, self.hidden, width, targets={name: adapted[name]}
            )
        ]


class LatentAttention(Attention):
    """DeepSeek-V2's: down to small latents, then up to each head. `head_dim` is not rotated."""

    branch: ClassVar[Branch] = "latent_attention"

    q_lora_rank: WidthOrZero
    """0 for a direct query projection."""
    kv_lora_rank: Width
    rope_head_dim: Width
    value_head_dim: Width

    @property
    def key_dim(self) -> int:
        return self.head_dim + self.rope_head_dim

    @property
    def matrices(self) -> Matrices:
        return (
            (self.q_lora_rank, self.hidden),
            (self.kv_lora_rank + self.rope_head_dim, self.hidden),
            (self.heads * self.key_dim, self.q_lora_rank or self.hidden),
            (self.heads * (self.head_dim + self.value_dim), self.kv_lora_rank),
            (self.hidden, self.heads * self.value_dim),
        )

    def _projection_parameters(self) -> Parameters:
        ranks = self.q_lora_rank + self.kv_lora_rank
        up = (self.q_lora_rank or self.hidden) * self.key_dim
        up += self.kv_lora_rank * (self.head_dim + self.value_dim)
        down = (self.hidden + self.qkv_bias) * (ranks + self.rope_head_dim)
        return Parameters(self.heads * up, down + ranks)

    def _project(self, ops: Ops, heads: Size, kv_heads: Size) -> list[int]:
        latents = ops.own_tokens * (self.q_lora_rank + self.kv_lora_rank)
        self._project_down(ops)
        if "mla_up_proj" in ops.kernels.recomputed:
            # After an all-to-all, attention holds copies, which stay.
            own = 1 - Size.axis("all_to_all_cp") * is_split(CP)
            values = ops.tokens * heads * (2 * self.key_dim + self.value_dim)
            ops.count("discarded", "qkv", values * own * ops.kernels.attention_bytes)
        with ops.checkpoint("mla_up_proj", inputs=latents):
            ops.norm("qkv", latents)
            ops.save_operand("qkv", latents)
            return self._project_up(ops, heads)

    def _project_up(self, ops: Ops, heads: Size) -> list[int]:
        tokens = ops.tokens
        if ops.kernels.plain_ops:  # the values are a view, which keeps the keys beside them
            ops.save("qkv", tokens * heads * self.head_dim)
        # Rotating and joining the parts copies every query, key and value.
        copied = tokens * heads * (2 * self.key_dim + self.value_dim)
        ops.elementwise("qkv", 2 * copied, 2 * copied, launches=6)
        queries, keyed = heads * self.key_dim, heads * (self.head_dim + self.value_dim)
        return [
            *ops.linear("qkv", tokens, self.q_lora_rank or self.hidden, queries, targets="q"),
            *ops.linear("qkv", tokens, self.kv_lora_rank, keyed, targets="k v"),
        ]

    def _project_down(self, ops: Ops) -> None:
        widths = {"k v": self.kv_lora_rank + self.rope_head_dim}
        widths |= {"q": self.q_lora_rank} if self.q_lora_rank else {}
        ops.linear("qkv", ops.own_tokens, self.hidden, sum(widths.values()), targets=widths)


def _output_bytes(kernels: Kernels) -> float:
    """Fused attention saves its output, and the projection after it shares that tensor.

    With delayed scaling the projection cannot cast it again later, so it saves its own.
    """
    if kernels.scaling != "delayed" or not kernels.transformer_engine:
        return kernels.value_bytes
    return kernels.saved_operand_bytes + kernels.attention_bytes * (kernels.attention == "flash")


def check_head_groups(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise InputError(f"kv_heads ({kv_heads}) must divide heads ({heads}); change one of them.")
