"""Adds ops up into units: the embedding, the head, and each kind of block."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from shardwright.costs.model import Costs
from shardwright.costs.ops import Numbers
from shardwright.costs.transformer.attention import add_attention
from shardwright.costs.transformer.ledger import ACTIVATION_BYTES, FP32_BYTES, MASK_BYTES, Ledger
from shardwright.costs.transformer.mlp import add_experts, add_mlp
from shardwright.costs.transformer.setting import RECOMPUTE, BlockSetting, Kernels
from shardwright.hardware import OpTimes
from shardwright.models.transformer import BlockKind, Transformer

TRAFFIC = ("tensor", "context", "expert")

LOSS_CHUNKS = 8  # torchtitan's default
_FUSED_LOSS_TRAFFIC_BYTES = 3 * ACTIVATION_BYTES  # two reads, and the gradient written in place

# torchtitan's policy keeps attention's output and that of every second product: q, v, the gate
# and the down projection. These are the shares that it computes again; other ops, all of them.
_REDONE_BY_OP_POLICY = {
    "qkv": 1 / 6,
    "attention": 0.0,
    "context": 0.0,
    "expert": 0.0,
    "tensor": 0.5,
    "mlp_up": 0.5,
    "mlp_down": 0.0,
    "experts_up": 0.5,
    "experts_down": 0.0,
}


@dataclass(frozen=True, kw_only=True, slots=True)
class UnitCost:
    """One micro-batch through one unit on one GPU. Times include exposed traffic."""

    forward_s: Numbers
    input_gradient_s: Numbers
    """With what is recomputed."""
    weight_gradient_s: Numbers
    parts_s: dict[str, Numbers]
    """How much of those three is "recompute", and each kind of TRAFFIC."""
    forward_traffic_s: dict[str, Numbers]

    launches: Numbers
    """Kernels and collectives that the host starts in the forward pass."""
    tensor_collectives: Numbers
    redone_launches: Numbers

    saved_bytes: Numbers
    logit_bytes: Numbers
    deferred_bytes: Numbers
    working_bytes: Numbers
    """Held only while the unit runs backward."""
    inference_bytes: Numbers
    """Held while it runs forward with nothing saved."""


def price_units(
    model: Transformer,
    costs: Costs,
    setting: BlockSetting,
    kernels: Kernels,
    op_times: OpTimes | None = None,
) -> list[UnitCost]:
    """The embedding, the head with its loss, then each kind in `model.block_counts`."""

    def total(ledger: Ledger, recompute: Numbers) -> UnitCost:
        if op_times is not None:
            _use_measured(ledger, op_times)
        return _add_up(ledger, model, recompute)

    return [
        total(_embedding(Ledger(costs, setting, kernels), model), recompute=0),
        total(_head(Ledger(costs, setting, kernels), model), recompute=0),
        *(
            total(_block(Ledger(costs, setting, kernels), model, kind), setting.recompute)
            for kind in model.block_counts
        ),
    ]


def vocab_share(model: Transformer, tp: Numbers, multiple: int) -> Numbers:
    """Rows of the embedding table on one GPU."""
    return np.ceil(model.vocab / (tp * multiple)) * multiple


def _embedding(ledger: Ledger, model: Transformer) -> Ledger:
    s, kernels = ledger.setting, ledger.kernels
    values = s.tokens * model.hidden
    ledger.elementwise("embedding", 2 * values, 2 * values, launches=4)
    # The gradient is dense: a table of zeros is written, then added to the running sum.
    table = vocab_share(model, s.tp, kernels.vocab_multiple) * model.hidden
    moved = table * 2 * (ACTIVATION_BYTES + FP32_BYTES)
    ledger.ops["embedding"].weight_gradient_s = ledger.costs.memory_bound(moved)
    ledger.tensor_exchange(model.hidden, product_s=0, pairs=0.5)
    return ledger


def _head(ledger: Ledger, model: Transformer) -> Ledger:
    s, kernels = ledger.setting, ledger.kernels
    columns = vocab_share(model, s.tp, kernels.vocab_multiple)
    ledger.norm("head", s.own_tokens * model.hidden)
    product_s = ledger.linear("head", s.tokens, model.hidden, columns, dtype="bf16")
    ledger.tensor_exchange(model.hidden, product_s, pairs=0.5)

    logits = s.tokens * columns
    traffic, kept, peak = {
        "plain": (kernels.loss_traffic_bytes, FP32_BYTES, kernels.logit_bytes),
        "fused": (_FUSED_LOSS_TRAFFIC_BYTES, ACTIVATION_BYTES, ACTIVATION_BYTES),
        "chunked": (kernels.loss_traffic_bytes, 0, kernels.logit_bytes / LOSS_CHUNKS),
    }[kernels.loss]
    each_way_s = ledger.costs.memory_bound(logits * traffic / 2)
    ledger.add("loss", each_way_s, each_way_s, launches=8)
    ledger.logit_bytes = logits * kept
    # Backward also holds the gathered input and its gradient, and that gradient's own share.
    rows = s.tokens + (s.own_tokens < s.tokens) * (s.tokens + s.own_tokens)
    ledger.needs(logits * max(peak - kept, 0) + rows * model.hidden * ACTIVATION_BYTES)
    return ledger


def _block(ledger: Ledger, model: Transformer, kind: BlockKind) -> Ledger:
    values = ledger.setting.own_tokens * model.hidden
    for name in ("attention_norm", "mlp_norm"):
        ledger.norm(name, values)
        if model.norms_per_layer == 4:
            ledger.elementwise(name, 2 * values, 3 * values)
            ledger.save(name, values)
        ledger.elementwise(name, 3 * values, 3 * values)  # the residual add
        if model.dropout:
            ledger.elementwise(name, 0.5 * values, 2.5 * values)
            ledger.save(name, values, MASK_BYTES)
    add_attention(ledger, model, kind.window)
    if kind.has_experts and model.experts:
        add_experts(ledger, model, model.experts)
    else:
        add_mlp(ledger, model, model.ffn)
    return ledger


def covers(times: OpTimes, setting: BlockSetting) -> Numbers:
    """Which settings lie on the measured axes."""
    on_axes = np.isin(setting.tp, times.tp) & np.isin(setting.micro_batch, times.micro_batch)
    return on_axes & (setting.cp == 1) & (setting.seq_len == times.seq_len)


def _use_measured(ledger: Ledger, times: OpTimes) -> None:
    s, covered = ledger.setting, covers(times, ledger.setting)
    row = np.argmax(np.equal.outer(s.tp, times.tp), axis=-1)
    column = np.argmax(np.equal.outer(s.micro_batch, times.micro_batch), axis=-1)
    for name, table in zip(times.ops, np.array(times.seconds), strict=True):
        if op := ledger.ops.get(name):
            backward_s = op.input_gradient_s + op.weight_gradient_s
            scale = np.where(covered, table[row, column, 1] / backward_s, 1)
            op.forward_s = np.where(covered, table[row, column, 0], op.forward_s)
            op.input_gradient_s = op.input_gradient_s * scale
            op.weight_gradient_s = op.weight_gradient_s * scale


def _add_up(ledger: Ledger, model: Transformer, recompute: Numbers) -> UnitCost:
    ops = ledger.ops
    forward_s = _sum(op.forward_s for op in ops.values())
    launches = _sum(op.launches for op in ops.values())
    all_saved = _sum(op.saved_bytes for op in ops.values())
    block_input = ledger.setting.own_tokens * model.hidden * ACTIVATION_BYTES

    redone_s: Numbers = 0.0
    redone_launches: Numbers = 0.0
    saved = all_saved
    if np.any(recompute):
        core = ops["attention"]
        shares = [(_REDONE_BY_OP_POLICY.get(name, 1.0), op) for name, op in ops.items()]
        # Nothing in backward reads the last product's output, so a compiler drops it.
        last_output = ops["mlp_down"].output_bytes if "mlp_down" in ops else 0.0
        by_mode = {
            "none": (0.0, 0.0, all_saved),
            "selective": (core.forward_s, core.launches, all_saved - ledger.score_bytes),
            "selective_op": (
                _sum(share * op.forward_s for share, op in shares),
                _sum(share * op.launches for share, op in shares),
                _sum((1 - share) * op.output_bytes for share, op in shares)
                + block_input
                - last_output,
            ),
            "full": (forward_s, launches, block_input),
        }
        redone_s, redone_launches, saved = (
            np.choose(recompute, choices)
            for choices in zip(*(by_mode[mode] for mode in RECOMPUTE), strict=True)
        )

    traffic = {name: ops[name] for name in TRAFFIC if name in ops}
    largest_output = np.max(np.broadcast_arrays(0, *(op.output_bytes for op in ops.values())), 0)
    return UnitCost(
        forward_s=forward_s,
        input_gradient_s=redone_s + _sum(op.input_gradient_s for op in ops.values()),
        weight_gradient_s=_sum(op.weight_gradient_s for op in ops.values()),
        parts_s={name: op.forward_s + op.input_gradient_s for name, op in traffic.items()}
        | {"recompute": redone_s},
        forward_traffic_s={name: op.forward_s for name, op in traffic.items()},
        launches=launches,
        tensor_collectives=ops["tensor"].launches,
        redone_launches=redone_launches,
        saved_bytes=saved,
        logit_bytes=ledger.logit_bytes,
        deferred_bytes=_sum(op.deferred_bytes for op in ops.values()),
        working_bytes=ledger.working_bytes + np.maximum(all_saved - saved, 0),
        inference_bytes=2 * block_input + np.maximum(largest_output, ledger.working_bytes),
    )


def _sum(values: Iterable[Numbers]) -> Numbers:
    return sum(values)
