"""A transformer's dimensions, and the units that follow from them."""

from collections import Counter
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from shardwright.files.checked import Checked, Count, CountOrZero
from shardwright.models import parts
from shardwright.models.checkpoint import UNKNOWN_CHECKPOINT, Unpriced
from shardwright.models.model import MAX_LAYERS, Model, Unit
from shardwright.models.parts.attention import check_head_groups
from shardwright.models.parts.mlp import ActivationTensors, check_top_k
from shardwright.models.parts.norm import NormForm
from shardwright.models.parts.part import Parameters, Width, WidthOrZero
from shardwright.models.storage import Quantization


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
    expert_groups: Width = 1
    top_groups: Width = 1
    """A token picks its experts from this many of the groups."""

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        check_top_k(self.top_k, self.count)
        return self


class LatentAttention(Checked):
    """Multi-head latent attention. The model's `head_dim` is the part of a key without rotation."""

    q_lora_rank: WidthOrZero
    """0 for a direct query projection."""
    kv_lora_rank: Width
    rope_head_dim: Width
    value_head_dim: Width


class EagerCode(Checked):
    """Where the model's PyTorch code saves other tensors than Llama's. Fused kernels do not."""

    fp32_norm: bool = False
    """Its RMS norms apply their weights in fp32."""
    fused_qkv: bool = False
    fused_gate: bool = False
    activation_tensors: ActivationTensors = 0
    fp32_router: bool = False
    logit_softcap: bool = False
    score_softcap: bool = False
    joined_queries: bool = False
    fp32_softmax: bool = True
    squared_activation: bool = False


class TowerBlocks(Checked):
    """A vision tower, whose blocks come before the decoder's."""

    blocks: Annotated[tuple[Unit, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    tokens: CountOrZero | None = None
    """As `Model.encoder_tokens`."""


class BlockKind(NamedTuple):
    has_experts: bool
    window: int | None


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
    parallel_residual: bool = False
    """Attention and the MLP read the same input."""
    qk_norm: bool = False
    attention_sinks: bool = False
    learned_positions: WidthOrZero = 0
    """Rows of the position table; 0 for rotary embeddings."""
    causal: bool = True
    labels: WidthOrZero | None = None
    """The outputs of a classifier, in place of the language model's head. 0 is no head at all."""
    label_bias: bool = False
    dropout: bool = False
    residual_dropout: bool | None = None
    """If it differs from `dropout`, which is then attention's alone."""
    eager: EagerCode = Field(default_factory=EagerCode)

    sliding_window: Count | None = None
    sliding_pattern: Annotated[tuple[bool, ...], Field(min_length=1)] = (True,)
    """Which layers use the window. It repeats along the model."""
    experts: Experts | None = None
    latent_attention: LatentAttention | None = None
    tower: TowerBlocks | None = Field(default=None, repr=False)
    other_parameters: Annotated[int, Field(ge=0, lt=1 << 53)] = 0
    """Held beside the embedding, but not run. Only `chain` and the totals count these two."""

    quantization: Quantization | None = None
    notes: tuple[str, ...] = ()
    """What was assumed or left out when this model was read."""
    checkpoint: Unpriced = UNKNOWN_CHECKPOINT

    @model_validator(mode="after")
    def _heads_form_groups(self) -> Self:
        check_head_groups(self.heads, self.kv_heads)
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
        return self.chain.parameters

    def block_parameters(self, kind: BlockKind) -> Parameters:
        return self._block(kind).parameters

    def forward_flops_per_token(self, seq_len: Any) -> Any:
        return self.chain.forward_flops_per_token(seq_len)

    @cached_property
    def chain(self) -> Model:
        """The same model as units of parts."""
        ends: dict[str, Any] = {"hidden": self.hidden, "vocab": self.vocab}
        others = [parts.Weights(count=self.other_parameters)] if self.other_parameters else []
        kinds = {kind: self._block(kind) for kind in self.block_counts}
        return Model(
            name=self.name,
            embedding=self._unit(
                parts.Embedding(**ends, positions=self.learned_positions), *others
            ),
            blocks=(*self.tower_blocks, *(kinds[kind] for kind in self.blocks)),
            encoder_tokens=self.tower.tokens if self.tower else None,
            head=self._unit(self._head),
            quantization=self.quantization,
            notes=self.notes,
        )

    @property
    def tower_blocks(self) -> tuple[Unit, ...]:
        return self.tower.blocks if self.tower else ()

    @property
    def drops_residuals(self) -> bool:
        return self.dropout if self.residual_dropout is None else self.residual_dropout

    @property
    def _norm_form(self) -> NormForm:
        return "rms_fp32" if self.norm == "rms" and self.eager.fp32_norm else self.norm

    @property
    def _head(self) -> parts.Part:
        same: dict[str, Any] = {"hidden": self.hidden, "norm": self._norm_form}
        if self.labels is not None:
            return parts.classifier(**same, labels=self.labels, bias=self.label_bias)
        softcap = self.eager.logit_softcap
        return parts.Head(**same, vocab=self.vocab, tied=self.tied_embeddings, softcap=softcap)

    def _unit(self, *members: parts.Part) -> Unit:
        return Unit(parts=members, width=self.hidden)

    def _block(self, kind: BlockKind) -> Unit:
        norm: dict[str, Any] = {"hidden": self.hidden, "form": self._norm_form}
        norm["dropout"] = self.drops_residuals
        counts: Any = {1: (1, 0), 2: (1, 1), 4: (2, 2)}[self.norms_per_layer]
        place: Any = "beside" if self.parallel_residual else "before"
        return self._unit(
            parts.Norm(**norm, module="attention_norm", count=counts[0]),
            self._attention(kind.window),
            parts.Norm(**norm, module="mlp_norm", count=counts[1], place=place),
            *self._feed_forward(self.experts if kind.has_experts else None),
        )

    def _attention(self, window: int | None) -> parts.Part:
        same = ("hidden", "heads", "kv_heads", "head_dim", "qkv_bias", "qk_norm", "dropout")
        fields = {name: getattr(self, name) for name in same}
        fields |= {"window": window, "out_bias": self.attention_out_bias}
        fields |= {"sinks": self.attention_sinks, "rotary": not self.learned_positions}
        fields |= {"fused_qkv": self.eager.fused_qkv, "causal": self.causal}
        fields |= {"softcap": self.eager.score_softcap, "joined_queries": self.eager.joined_queries}
        fields["fp32_softmax"] = self.eager.fp32_softmax
        if self.qk_norm and self.eager.fp32_norm:
            fields["qk_norm_form"] = "rms_fp32"
        if self.latent_attention:
            return parts.LatentAttention(**fields, **dict(self.latent_attention))
        return parts.Attention(**fields)

    def _feed_forward(self, experts: Experts | None) -> list[parts.Part]:
        common: dict[str, Any] = {"hidden": self.hidden, "gated": self.gated_mlp}
        common["activation_tensors"] = self.eager.activation_tensors
        common["squared"] = self.eager.squared_activation
        common["fused_gate"] = self.eager.fused_gate
        if experts is None:
            return [parts.Mlp(**common, ffn=self.ffn, bias=self.mlp_bias)]
        routed = {n: value for n, value in experts if n not in ("shared_ffn", "dense_layers")}
        routed["fp32_router"] = self.eager.fp32_router
        shared = [parts.Mlp(**common, ffn=experts.shared_ffn)] if experts.shared_ffn else []
        return [*shared, parts.RoutedExperts(**common, **routed)]
