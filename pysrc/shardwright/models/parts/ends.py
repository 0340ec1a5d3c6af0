"""The two ends of a language model."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwright.models.parts.norm import (
    FORMS,
    Norm,
    NormForm,
    norm_bytes,
    save_statistics,
    write_norm,
)
from shardwright.models.parts.ops import FP32_BYTES, INDEX_BYTES, Kernels, Ops
from shardwright.models.parts.part import ParameterGroup, Parameters, Part, Width, WidthOrZero
from shardwright.models.parts.sizes import SEQUENCE_SHARDS, TP, Amount, Size, is_split

LOSS_CHUNKS = 8  # torchtitan's default
LIGER_CHUNK_BYTES = 8
"""For each logit of a chunk, from the peaks in Liger-Kernel's benchmarks."""


class Embedding(Part):
    hidden: Width
    vocab: Width
    positions: WidthOrZero = 0
    """Rows of a learned table of positions."""

    @property
    def parameters(self) -> Parameters:
        return Parameters(self.vocab * self.hidden, self.positions * self.hidden)

    def groups(self, kernels: Kernels) -> Iterator[ParameterGroup]:
        size = (own_vocab(self.vocab, kernels) + self.positions) * self.hidden
        tables = ((self.vocab, self.hidden), (self.positions, self.hidden))
        yield ParameterGroup(size, matrices=tables)

    def flops_per_token(self, seq_len: Any) -> Any:
        return 0.0

    def write(self, ops: Ops) -> None:
        values = ops.tokens * self.hidden
        ops.elementwise("embedding", 2 * values, 2 * values, launches=4)
        if ops.kernels.plain_ops:  # the positions
            ops.count("common", "embedding", ops.seq_len * INDEX_BYTES)
        # The gradient is dense: a table of zeros is written, then added to the running sum.
        moved = ops.value_bytes + (ops.value_bytes + 2 * FP32_BYTES) * Size.axis("adds_gradients")
        table = own_vocab(self.vocab, ops.kernels) * self.hidden
        ops.add("stream", "weight_gradient", "embedding", table * moved)
        ops.tensor_exchange(self.hidden, (), pairs=0.5)


class Head(Part):
    """The final norm, the product that gives the logits, and the loss."""

    hidden: Width
    vocab: Width
    norm: NormForm = "rms"
    tied: bool = False
    """It multiplies by the embedding's table."""
    bias: bool = False
    softcap: bool = False
    """The logits pass through a tanh."""

    @property
    def parameters(self) -> Parameters:
        table = self.vocab * (self.hidden * (not self.tied) + self.bias)
        return Parameters(table, self.hidden * FORMS[self.norm].weights)

    def groups(self, kernels: Kernels) -> Iterator[ParameterGroup]:
        table = own_vocab(self.vocab, kernels) * self.hidden
        matrices = ((self.vocab, self.hidden),)
        yield ParameterGroup(table, multiplied=table, tied=self.tied, matrices=matrices)
        yield ParameterGroup(self.bias * self.vocab / TP + self.parameters.replicated)

    def flops_per_token(self, seq_len: Any) -> Any:
        return 2.0 * self.hidden * self.vocab

    def write(self, ops: Ops) -> None:
        forward, backward = self._predict(ops)
        ops.count("loss_forward_working", "loss", forward)
        ops.count("loss_working", "loss", backward)

    def _predict(self, ops: Ops) -> tuple[Size, Size]:
        """Returns the bytes that the loss holds at each pass's peak, above what it saves."""
        columns, width = own_vocab(self.vocab, ops.kernels), ops.value_bytes
        write_norm(ops, "head", ops.own_tokens * self.hidden, self.norm)
        save_statistics(ops, "head", ops.own_tokens, self.hidden, self.norm)
        if ops.kernels.plain_norms:
            each = norm_bytes(self.norm, ops.kernels)
            ops.count("working", "", ops.own_tokens * self.hidden * (each.backward - each.saved))
        ops.save_input("head", ops.own_tokens * self.hidden)
        ops.save_gathered("head", self.hidden)
        products = ops.linear("head", ops.tokens, self.hidden, columns, full_precision=True)
        ops.tensor_exchange(self.hidden, products, pairs=0.5)

        if ops.kernels.triton and ops.kernels.loss == "chunked":
            return self._fused_with_product(ops, columns)
        # Bytes for each logit: moved in both passes, saved, and held at the peak.
        plain_traffic, plain_peak = Size.axis("loss_traffic_bytes"), Size.axis("logit_bytes")
        if ops.kernels.plain_tp:  # a loss over a split vocabulary makes its softmax apart
            plain_peak += FP32_BYTES * is_split(TP)
        by_loss: dict[str, tuple[Amount, float, Amount]] = {
            "plain": (plain_traffic, FP32_BYTES, plain_peak),
            # Two reads, and the gradient written in place. A trainer may copy the logits around it.
            "fused": (3 * width, width, width + Size.axis("fused_logit_copy_bytes")),
            "chunked": (plain_traffic, 0, plain_peak / LOSS_CHUNKS),
        }
        traffic, kept, peak = by_loss[ops.kernels.loss]
        logits, chunks = ops.tokens * columns, LOSS_CHUNKS if ops.kernels.loss == "chunked" else 1
        for role in ("forward", "input_gradient"):
            ops.add("stream", role, "loss", logits * traffic / 2)
        ops.count("launches", "loss", 8)
        ops.count("logits", "loss", logits * kept)
        if ops.kernels.plain_ops:  # the labels, padded and then shifted
            ops.save("loss", 2 * ops.tokens, INDEX_BYTES)
        if self.softcap and ops.kernels.plain_ops and ops.kernels.loss == "plain":
            ops.elementwise("loss", 6 * logits, 7 * logits, launches=3)
            ops.count("logits", "loss", logits * width)
        # With sequence parallelism, backward also holds the gathered input and its gradient.
        rows = ops.tokens + is_split(SEQUENCE_SHARDS) * (ops.tokens + ops.own_tokens)
        ops.needs(rows * self.hidden + logits / chunks)
        # Forward has the 16-bit logits where backward has one more gradient in fp32.
        spared = FP32_BYTES - width
        if ops.kernels.plain_ops and ops.kernels.loss == "plain" and width == FP32_BYTES:
            spared = FP32_BYTES  # the cast makes no copy
        in_forward = Size.of(np.maximum, peak - kept - spared / chunks, 0)
        return logits * in_forward, logits * Size.of(np.maximum, peak - kept, 0)

    def _fused_with_product(self, ops: Ops, columns: Size) -> tuple[Size, Size]:
        """Liger's: each chunk of logits is about as large as the input, and becomes its gradients
        at once. Each chunk's gradient of the table is written, then added to the sum."""
        chunks, width = 2 ** math.floor(math.log2(-(-self.vocab // self.hidden))), ops.value_bytes
        logits, table = ops.tokens * columns, columns * (self.hidden * width * ops.trains("head"))
        ops.add("stream", "forward", "loss", logits * (3 * width / chunks), times=chunks)
        ops.add("stream", "weight_gradient", "head", 3 * table, times=chunks)
        ops.count("launches", "loss", 3 * chunks)
        ops.count("logits", "loss", ops.tokens * self.hidden * width)
        ops.needs(ops.tokens * self.hidden)
        return logits * (LIGER_CHUNK_BYTES / chunks) + 2 * table, table


class LookaheadHead(Head):
    """The ends of a multi-token-prediction layer, as in DeepSeek-V3. Its block is beside it.

    It joins the last hidden state to the next token's embedding, and predicts with the model's
    own head.
    """

    copies_table: bool = False
    """In a pipeline, its stage needs a copy of the embedding's table for it."""

    @property
    def parameters(self) -> Parameters:
        return Parameters(2 * self.hidden**2, 3 * super().parameters.replicated)

    def groups(self, kernels: Kernels) -> Iterator[ParameterGroup]:
        yield from Part.groups(self, kernels)
        if self.copies_table:
            yield ParameterGroup(own_vocab(self.vocab, kernels) * self.hidden, tied=True)

    def flops_per_token(self, seq_len: Any) -> Any:
        return super().flops_per_token(seq_len) + 2.0 * self.parameters.split

    def write(self, ops: Ops) -> None:
        Embedding(hidden=self.hidden, vocab=self.vocab).write(ops)
        joined = ops.own_tokens * 2 * self.hidden
        write_norm(ops, "lookahead", joined, self.norm)
        ops.save_operand("lookahead", joined)
        products = ops.linear("lookahead", ops.tokens, 2 * self.hidden, self.hidden / TP)
        ops.tensor_exchange(2 * self.hidden, products, pairs=0.5)
        self._predict(ops)  # the losses run backward one after another, so they share one peak


def classifier(hidden: int, norm: NormForm, labels: int, bias: bool = False) -> Part:
    """A decoder's last norm, and the product that gives its labels, if it has any."""
    if not labels:
        return Norm(hidden=hidden, form=norm, module="head")
    return Head(hidden=hidden, vocab=labels, norm=norm, bias=bias)


def own_vocab(vocab: int, kernels: Kernels) -> Size:
    """Rows of the table on one GPU."""
    return Size.of(_padded_share, vocab, TP, kernels.vocab_multiple)


def _padded_share(vocab: float, tp: Any, multiple: float) -> Any:
    return np.ceil(vocab / (tp * multiple)) * multiple
