"""A transformer's dimensions, and the parameters and FLOPs that follow from them."""

from collections import Counter
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from shardwright.errors import InputError
from shardwright.files.checked import Checked, Count, CountOrZero

MAX_LAYERS = 4096

Width = Annotated[int, Field(ge=1, le=1 << 24)]
WidthOrZero = Annotated[int, Field(ge=0, le=1 << 24)]


class Experts(Checked):
    """A mixture of experts in place of the MLP."""

    count: Width
    top_k: Width
    ffn: Width
    """The width of one routed expert."""
    shared_ffn: WidthOrZero = 0
    """The width of all shared experts together."""
    shared_gate: bool = False
    """A learned scalar gate on the shared expert."""
    bias: bool = False
    """Biases in the router and the experts."""
    dense_layers: tuple[CountOrZero, ...] = ()
    """The layers, from 0, that keep a plain MLP."""

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.top_k > self.count:
            raise InputError(f"top_k ({self.top_k}) must not exceed count ({self.count}).")
        return self


class LatentAttention(Checked):
    """Multi-head latent attention. The model's `head_dim` is the part of a key without rotation."""

    q_lora_rank: WidthOrZero
    """0 for a direct query projection."""
    kv_lora_rank: Width
    rope_head_dim: Width
    value_head_dim: Width


class BlockKind(NamedTuple):
    has_experts: bool
    window: int | None


class Parameters(NamedTuple):
    """Parameter counts, by how parallelism divides them."""

    split: int
    """Divided among tensor-parallel ranks."""
    replicated: int
    """Whole on each of them: norms, routers, biases added after a reduction."""
    routed: int = 0
    """Routed experts, divided among expert-parallel ranks."""


class Transformer(Checked):
    """A causal decoder.

    >>> tiny = Transformer(layers=2, hidden=8, heads=2, kv_heads=2, head_dim=4, ffn=16, vocab=10)
    >>> tiny.parameters == 2 * (4 * 8 * 8 + 3 * 8 * 16 + 2 * 8) + 2 * 10 * 8 + 8
    True
    """

    name: str = "custom"
    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS)]
    hidden: Width
    heads: Width
    kv_heads: Width
    head_dim: Width
    ffn: Width
    """The width of one MLP matrix."""
    vocab: Width

    gated_mlp: bool = True
    tied_embeddings: bool = False
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    norm: Literal["rms", "layer"] = "rms"
    norms_per_layer: Literal[1, 2, 4] = 2
    qk_norm: bool = False
    attention_sinks: bool = False
    learned_positions: WidthOrZero = 0
    """Rows of the position table; 0 for rotary embeddings."""
    dropout: bool = False

    sliding_window: Count | None = None
    sliding_pattern: Annotated[tuple[bool, ...], Field(min_length=1)] = (True,)
    """Which layers use the window. It repeats along the model."""
    experts: Experts | None = None
    latent_attention: LatentAttention | None = None

    notes: tuple[str, ...] = ()
    """What was assumed or left out when this model was read."""

    @model_validator(mode="after")
    def _heads_form_groups(self) -> Self:
        if self.heads % self.kv_heads:
            raise InputError(
                f"kv_heads ({self.kv_heads}) must divide heads ({self.heads}); change one of them."
            )
        return self

    @cached_property
    def blocks(self) -> tuple[BlockKind, ...]:
        """Each layer's kind, in order."""
        dense = set(self.experts.dense_layers if self.experts else range(self.layers))
        pattern = self.sliding_pattern
        return tuple(
            BlockKind(i not in dense, self.sliding_window if pattern[i % len(pattern)] else None)
            for i in range(self.layers)
        )

    @cached_property
    def block_counts(self) -> dict[BlockKind, int]:
        return dict(Counter(self.blocks))

    @property
    def key_dim(self) -> int:
        latent = self.latent_attention
        return self.head_dim + (latent.rope_head_dim if latent else 0)

    @property
    def value_dim(self) -> int:
        return self.latent_attention.value_head_dim if self.latent_attention else self.head_dim

    @property
    def mlp_inputs(self) -> int:
        """Matrices that lead into the MLP: gate and up, or up alone."""
        return 2 if self.gated_mlp else 1

    @property
    def norm_parameters(self) -> int:
        return self.hidden * (2 if self.norm == "layer" else 1)

    @property
    def parameters(self) -> int:
        tables = self.vocab * (1 if self.tied_embeddings else 2) + self.learned_positions
        blocks = sum(n * sum(self.block_parameters(k)) for k, n in self.block_counts.items())
        return blocks + tables * self.hidden + self.norm_parameters

    def block_parameters(self, kind: BlockKind) -> Parameters:
        parts = [self._attention(), Parameters(0, self.norms_per_layer * self.norm_parameters)]
        if kind.has_experts and (experts := self.experts):
            router = experts.count * (self.hidden + experts.bias)
            routed = experts.count * sum(self._mlp(experts.ffn, experts.bias))
            parts += [
                self._mlp(experts.shared_ffn, bias=False),
                Parameters(0, router + experts.shared_gate * self.hidden, routed),
            ]
        else:
            parts.append(self._mlp(self.ffn, self.mlp_bias))
        return Parameters(*map(sum, zip(*parts, strict=True)))

    def forward_flops_per_token(self, seq_len: Any) -> Any:
        """Matrix products only, with causal attention halved. Backward costs twice as much."""
        flops = 2.0 * self.hidden * self.vocab
        used_share = self.experts.top_k / self.experts.count if self.experts else 0
        for kind, count in self.block_counts.items():
            weights = self.block_parameters(kind)
            active = weights.split + weights.replicated + weights.routed * used_share
            scores = self.heads * mean_keys(seq_len, kind.window)
            flops = flops + 2 * count * (active + scores * (self.key_dim + self.value_dim))
        return flops

    def _mlp(self, width: int, bias: bool) -> Parameters:
        matrices = (self.mlp_inputs + 1) * self.hidden * width
        return Parameters(matrices + bias * self.mlp_inputs * width, bias * self.hidden)

    def _attention(self) -> Parameters:
        split = self.heads * (self.value_dim * self.hidden + self.attention_sinks)
        replicated = self.attention_out_bias * self.hidden + self.qk_norm * 2 * self.head_dim
        if latent := self.latent_attention:
            ranks = latent.q_lora_rank + latent.kv_lora_rank
            replicated += (self.hidden + self.qkv_bias) * (ranks + latent.rope_head_dim) + ranks
            split += (latent.q_lora_rank or self.hidden) * self.heads * self.key_dim
            split += latent.kv_lora_rank * self.heads * (self.head_dim + self.value_dim)
        else:
            projected = (self.heads + 2 * self.kv_heads) * self.head_dim
            split += (self.hidden + self.qkv_bias) * projected
        return Parameters(split, replicated)


def mean_keys(seq_len: Any, window: int | None) -> Any:
    """How many keys a query sees on average under a causal mask.

    >>> float(mean_keys(1024, None)), float(mean_keys(1024, 128))
    (512.0, 120.0)
    """
    reach = 1.0 * (seq_len if window is None else np.minimum(seq_len, window))
    return reach * (1 - reach / (2 * seq_len))
